"""`gpushard kernels diff` and `pack`."""

import gzip
import io
import json
import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.kernels import diff as comparison
from pytest_gpushard.kernels.diff import archives, pair_up
from pytest_gpushard.kernels.diff.variants import Variant, bare_assembly
from tests.fakes.artifacts import zipped
from tests.fakes.github import REPO, Answer, FakeGitHub
from tests.schemas import validate

DATA = Path(__file__).parents[2] / "data"
PTX = """\
.global .align 1 .b8 assertFile_0[{line}] = {{{line}}};
.entry kernel() {{
\t.loc\t1 {line} 0  // {path}:{line}:0
$L__tmp{line}:
\tmul.f32 %r{block}, %r1, {factor};
\t{{ // callseq 0, 0
\tst.param.b32 \t[param2], {line};
\tcall.uni __assertfail, (param0, param1, param2, param3, param4);
\t}} // callseq 0
}}
\t.file\t1 "{path}"
\t.section\t.debug_info
\t{{
.b8 {line}
\t}}
"""
AMDGCN = """\
\t.file\t1 "{path}" "k.py"
\t.loc\t1 {line} 0
\tv_mul_f32 v{block}, {factor}, v1
\t.section\t.debug_str,"MS",@progbits,1
\t.asciz\t"{path}"
\t.amdgpu_metadata
    .vgpr_count: 4
"""
TTIR = """\
#loc = loc("{path}":{line}:0)
tt.func public @kernel(%x: !tt.ptr<f32> loc("x"(#loc))) {{
  %c = arith.constant dense<{factor}> : tensor<{block}xf32> loc(#loc{line})
"""


def variant(name="scale", *, block=64, factor=3, path="/a/k.py", line=8, suffix="ptx", **options):
    values = {"block": block, "factor": factor, "path": path, "line": line}
    stem = f"serial/triton/V{block}{factor}{line}/{name}"
    metadata = {"name": name, "hash": stem, "num_warps": 4, "extern_libs": [path], **options}
    return {
        f"{stem}.json": json.dumps(metadata),
        f"{stem}.ttir": TTIR.format(**values),
        f"{stem}.{suffix}": (PTX if suffix == "ptx" else AMDGCN).format(**values),
        f"{stem}.cubin": path,
    }


def without(suffix, files):
    return {name: text for name, text in files.items() if not name.endswith(suffix)}


def folder(name, files):
    Path(name).mkdir()
    for path, text in files.items():
        Path(name, path).parent.mkdir(parents=True, exist_ok=True)
        Path(name, path).write_text(text)
    return name


def tarred(files, compression=""):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=f"w:{compression}") as archive:
        for name, text in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(text)
            archive.addfile(header, io.BytesIO(text.encode()))
    return content.getvalue()


@pytest.fixture
def diff(gpushard):
    """Compare two caches, each the files of a folder or the bytes of an archive."""

    def place(name, cache):
        if isinstance(cache, dict):
            return folder(name, cache)
        Path(name).write_bytes(cache)
        return name

    return lambda old, new, *options: gpushard(
        "kernels", "diff", place("old", old), place("new", new), *options
    )


def differences(result):
    return json.loads(result.stdout)["differences"]


@pytest.mark.parametrize(("other", "names"), [("moved", []), ("changed", ["scale_kernel"] * 2)])
def test_real_caches(gpushard, corpus, other, names):
    caches = (corpus / f"triton-caches/triton-{each}.tar.gz" for each in ("base", other))
    result = gpushard("kernels", "diff", *caches, "--json")
    assert result.exit_code == bool(names)
    assert [each["kernel"] for each in differences(result)] == names


@pytest.mark.parametrize("suffix", ["ptx", "amdgcn"])
@pytest.mark.parametrize("factor", [3, 5])
def test_code_counts_and_its_place_does_not(diff, suffix, factor):
    moved = variant(suffix=suffix, factor=factor, path="/else (where)/k.py", line=70)
    assert diff(variant(suffix=suffix), moved).exit_code == (factor != 3)


def test_stripping_keeps_what_is_not_a_place():
    assert ".vgpr_count: 4" in bare_assembly(AMDGCN, "amdgcn")
    other_call = "{ // callseq 1\nst.param.b32 [param2], 7;\ncall f, (a);\n} // callseq 1"
    assert other_call in bare_assembly(PTX + other_call, "ptx")


def test_each_variant_is_paired_with_its_own_block_size(diff):
    blocks = range(10, 20)
    old, new = (
        {k: v for block in blocks for k, v in variant(block=block, factor=factor).items()}
        for factor in (3, 5)
    )
    found = differences(diff(old, new, "--json"))
    assert len(found) == len(blocks)
    assert all(each["reference"].replace("38/", "58/") == each["current"] for each in found)


def test_json_is_the_sample_and_fits_the_schema(diff):
    old = variant() | variant("gone") | variant("kept")
    result = diff(old, variant(factor=5) | variant("kept") | variant("kept", block=32), "--json")
    data = json.loads(result.stdout)
    assert [each["status"] for each in data["differences"]] == ["changed", "removed", "added"]
    validate(data, json.loads((DATA / "schemas/kernel-diff.schema.json").read_text()))
    assert data == json.loads((DATA / "samples/kernel-diff.json").read_text())


@pytest.mark.parametrize("option", ["shared", "brand_new_option"])
def test_metadata_alone_can_differ(diff, option):
    result = diff(variant(), variant(**{option: 8}))
    assert (result.exit_code, f"+{option}: 8" in result.output) == (1, True)


def test_the_order_of_metadata_does_not_count(diff):
    target = {"backend": "cuda", "arch": 90}
    assert diff(variant(target=target), variant(target=dict(sorted(target.items())))).exit_code == 0


def test_filter_and_report(diff):
    old, new = variant() | variant("add"), variant(factor=5) | variant("add")
    result = diff(old, new, "--kernel=a*", "--report=report.txt")
    assert result.exit_code == 0
    assert Path("report.txt").read_text() == result.output
    assert "1 variant compared" in result.output


def test_copies_litter_and_other_compilers_do_not_count(diff):
    copy = {name.replace("serial", "parallel"): text for name, text in variant().items()}
    litter = {"inductor/a.json": "[", "cupy/b.ptx": "x", "t/k.autotune.json": "{}"}
    draft = {f"t/tmp.pid_1/{Path(name).name}": text for name, text in variant("half").items()}
    result = diff(variant(), variant() | copy | litter | draft)
    assert result.output == "Kernels are the same: 1 variant compared\n"


FORMS = {
    "tar": tarred,
    **{each: lambda files, each=each: tarred(files, each) for each in ("gz", "bz2", "xz")},
    "zip": zipped,
    "artifact": lambda files: zipped({"kernels.bin": tarred(files, "gz")}),
    "windows": lambda files: zipped(
        {
            name.replace("/", "\\"): "\ufeff" + text.replace("\n", "\r\n")
            for name, text in files.items()
        }
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_archives(diff, form):
    result = diff(FORMS[form](variant() | variant("add")), variant(factor=5) | variant("add"))
    assert "1 variant changed, 1 the same" in result.output
    assert "+   mul.f32 %r64, %r1, 5;" in result.output


def test_paths_in_an_archive_are_only_labels(diff, pytester):
    outside = {f"{pytester.path}/out/../{name}": text for name, text in variant().items()}
    assert diff(tarred(outside), variant()).exit_code == 0
    assert not Path("out").exists()
    assert not Path("serial").exists()


TWO = tarred(variant() | variant("add"))
UNUSABLE = {
    "empty": ({}, "holds no Triton kernels"),
    "binary only": (without(".ptx", variant()), "TRITON_STORE_BINARY_ONLY"),
    "partly binary": (variant() | without(".ptx", variant("b")), "TRITON_STORE_BINARY_ONLY"),
    "bad metadata": (variant() | {"t/k.ptx": "x", "t/k.json": "[" * 9999}, "metadata"),
    "empty assembly": (variant() | {"t/k.ptx": ""}, "is empty"),
    "error page": (b"<html>", "not a folder, a tar or a zip"),
    "cut between files": (TWO[:4096], "truncated"),
    "damaged header": (TWO[:4096] + b"?" + TWO[4097:], "damaged"),
    "bad checksum": (gzip.compress(TWO)[:-8] + bytes(8), "damaged"),
    "cut zip": (zipped(variant())[:-30], "truncated"),
    "repeated path": (TWO[:4096] + TWO, "twice"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_what_cannot_be_compared_is_never_the_same(diff, case):
    cache, message = UNUSABLE[case]
    result = diff(cache, cache, "--report=report.txt")
    assert (result.exit_code, message in result.output) == (2, True)
    assert message in Path("report.txt").read_text()


def test_a_filter_must_match(diff):
    assert diff(variant(), variant(), "--kernel=scale", "--kernel=typo").exit_code == 2


def test_a_filter_does_not_hide_an_empty_cache(diff):
    assert diff({}, variant(), "--kernel=scale").exit_code == 2


@pytest.mark.parametrize("other", ["cache/../cache", "missing"])
def test_two_caches_are_needed(gpushard, other):
    assert gpushard("kernels", "diff", folder("cache", variant()), other).exit_code == 2


@pytest.mark.parametrize("form", ["gz", "zip", "artifact"])
@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_TOTAL_BYTES", "MAX_ENTRIES"])
def test_limits(diff, monkeypatch, form, limit):
    monkeypatch.setattr(archives, limit, 2 if limit == "MAX_ENTRIES" else 600)
    cache = FORMS[form](variant(path="p" * 700))
    assert diff(cache, cache).exit_code == 2


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_crash_does_not_pass_for_a_difference(diff, monkeypatch, error):
    def crash(*arguments):
        raise error

    monkeypatch.setattr(comparison, "pair_up", crash)
    assert diff(variant(), variant()).exit_code == 2


def test_long_and_many_diffs_are_cut_and_say_so(diff, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_DIFFS", 1)
    old, new = (variant("a", factor=n) | variant("b", factor=n) for n in (3, 5))
    new["serial/triton/V6458/a.ptx"] += "nop;\n" * 5000
    output = diff(old, new).output
    assert "cut short" in output
    assert "No diff is shown for 1 changed variant" in output


def test_pack_is_reproducible_and_holds_only_what_diff_reads(gpushard):
    files = variant() | variant("add", block=32)
    folder("a", files)
    folder("b", dict(reversed(files.items())) | {"inductor/x.json": "{}"})
    for path in Path("b").rglob("*"):
        os.utime(path, (1, 1))
    for name in "ab":
        assert gpushard("kernels", "pack", name, f"--output={name}.tgz").exit_code == 0
    assert Path("a.tgz").read_bytes() == Path("b.tgz").read_bytes()
    with tarfile.open("a.tgz") as archive:
        assert set(archive.getnames()) == set(without(".cubin", files))
    assert gpushard("kernels", "diff", "a.tgz", "b").exit_code == 0


def test_pack_follows_no_link_and_keeps_the_old_archive(gpushard):
    folder("cache", without(".ptx", variant()))
    Path("out.tgz").write_text("old")
    Path("cache/serial/triton/V6438/scale.ptx").symlink_to(Path("out.tgz").resolve())
    result = gpushard("kernels", "pack", "cache", "--output=out.tgz")
    assert (result.exit_code, "is a link" in result.output) == (2, True)
    assert Path("out.tgz").read_text() == "old"


@pytest.fixture
def pull_request(monkeypatch):
    monkeypatch.setenv("GITHUB_REPOSITORY", REPO)
    monkeypatch.setenv("GITHUB_REF", "refs/pull/1/merge")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    with FakeGitHub() as github:
        github.add_issue("A pull request")
        yield github.install(monkeypatch)


def test_one_comment_follows_the_verdict(diff, gpushard, pull_request):
    diff(variant("@all"), variant("@all", factor=5), "--comment")
    (comment,) = pull_request.comments[1]
    assert "- `@all`: 1 variant changed" in comment["body"]
    assert "```diff" in Path("summary.md").read_text()
    # The paths stay the same, because they identify the comment when the job has no full name.
    Path("old").rename("gone")
    gpushard("kernels", "diff", "old", "new", "--comment")
    (comment,) = pull_request.comments[1]
    assert "could not be compared" in comment["body"]


def test_a_large_comment_fits(diff, pull_request):
    old, new = (
        {
            name: text + f"add.s32 %r1, %r2, {factor};\n" * 300 * name.endswith(".ptx")
            for index in range(12)
            for name, text in variant(f"k{index}", factor=factor).items()
        }
        for factor in (3, 5)
    )
    diff(old, new, "--comment")
    assert "Cut short to fit" in pull_request.comments[1][0]["body"]


def test_a_read_only_token_is_a_notice(diff, pull_request):
    pull_request.script = [None, Answer(403, {"message": "Resource not accessible"})]
    result = diff(variant(), variant(), "--comment")
    assert (result.exit_code, "read-only" in result.output) == (0, True)


few = st.sampled_from("ab")
caches = st.lists(
    st.builds(
        lambda name, options, code, program: Variant(
            name, "", options.encode(), options, code.encode(), program.encode(), b"", "", "ptx"
        ),
        *[few] * 4,
    )
)


@given(caches, caches)
def test_no_new_or_lost_code_goes_unreported(old, new):
    def outputs(variants):
        return {(each.name, each.metadata, each.code) for each in variants}

    found = pair_up(old, new)
    assert outputs(old) - outputs(new) <= outputs(found.removed + [a for a, _ in found.changed])
    assert outputs(new) - outputs(old) <= outputs(found.added + [b for _, b in found.changed])
    assert all(a.name == b.name and outputs([a]) != outputs([b]) for a, b in found.changed)
    assert found == pair_up(old[::-1], new[::-1])
    assert pair_up(old, old[::-1]).same == len(set(old))
