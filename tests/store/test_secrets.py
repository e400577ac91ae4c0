"""No secret of a shard reaches its receipt, or what is made from that."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.support.secrets import Secrets

LEAKY = """
    import os, pytest
    TOKEN = os.environ["HF_TOKEN"]

    @pytest.mark.parametrize("token", [TOKEN, os.environ["OLD_TOKEN"], "empty", "wrong"])
    def test_id(token): pass
    @pytest.mark.parametrize("token", [TOKEN])
    def test_folder(token, tmp_path): pytest.skip(str(tmp_path))
    def test_late(monkeypatch):
        monkeypatch.setenv("LATE_TOKEN", "Made" + "UpLater")
        pytest.skip(os.environ["LATE_TOKEN"])
    def test_skip(): pytest.skip(TOKEN)
    def test_shortened(): assert TOKEN == "x"
    def test_removed(monkeypatch, record_property):
        monkeypatch.delenv("HF_TOKEN")
        record_property(TOKEN, TOKEN)
        print(TOKEN)
        raise OSError(TOKEN)
"""


@pytest.mark.parametrize("options", [[], ["-n2"]])
def test_shards_with_different_tokens_agree_and_record_none(suite, gpushard, monkeypatch, options):
    suite.write("test_a.py", LEAKY)
    ids = ("***HF_TOKEN", "***OLD_TOKEN", "empty", "wrong")
    suite.durations({f"test_a.py::test_id[{each}]": 9 for each in ids})
    monkeypatch.setenv("OLD_TOKEN", "hf_MadeUpLongAgo")
    for shard in (1, 2):
        monkeypatch.setenv("HF_TOKEN", f"hf_MadeUp{str(shard) * 30}MadeUp")
        suite.run(f"--shard={shard}/2", *options, beside=["xdist"], isolated=True)
    monkeypatch.delenv("HF_TOKEN")
    merge = gpushard("merge", "--junit=report.xml")
    assert (merge.exit_code, merge.output.splitlines()[-1]) == (1, "failed: 2 of 9 tests failed")
    texts = [each.read_text() for each in (*suite.receipt_paths(), suite.path / "report.xml")]
    assert all(f"test_id[{each}]" in texts[-1] for each in ids)
    assert "MadeUp" not in "".join(texts)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("HF_TOKEN_READ", "abcdefgh", "***"),
        ("AWS_SECRET_ACCESS_KEY", "abcdefgh", "***"),
        ("PGPASSWORD", "hunter2", "***"),
        ("DATABASE_URL", "pg://me:abcdefgh@host", "pg://me:***@host"),
        ("HF_TOKEN_PATH", "/home/me/token", "/home/me/token"),
        ("TOKENIZER", "bert-base", "bert-base"),
        ("GITHUB_SECRET_SOURCE", "Actions", "Actions"),
        ("TOKEN_LIMIT", "131072", "131072"),
    ],
)
def test_which_variables_look_secret(name, value, shown):
    assert Secrets({name: value}).mask(value) == shown


@given(st.text(max_size=20))
def test_a_secret_is_masked_however_it_is_quoted(middle):
    value = f"start{middle}finish"
    for text in (value, repr(value), json.dumps(value)):
        assert Secrets({"API_KEY": value}).mask(text).strip("'\"") == "***"


@given(st.integers(0, 20), st.integers(10, 16))
def test_a_long_piece_of_a_token_is_masked(start, length):
    token = "hf-0123456789abcdefghijklmnopqrstuvwxyz"
    piece, secrets = token[start : start + length], Secrets({"HF_TOKEN": token})
    assert secrets.mask(f"+ {piece}! {piece.replace('-', '_')}") == "+ ***! ***"


def test_pieces_of_a_secret_path_are_ordinary_text():
    secrets = Secrets({"GOOGLE_APPLICATION_CREDENTIALS": "/home/runner/work/key.json"})
    assert secrets.mask("/home/runner/work/test_a.py") == "/home/runner/work/test_a.py"


def test_an_entry_and_a_printed_command_find_a_masked_test(suite, gpushard, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    mark = "import pytest\n@pytest.mark.parametrize('db', ['postgres'])\n"
    suite.write("test_a.py", f"{mark}def test_a(db): assert 0\n{mark}def test_b(db): assert 0")
    suite.write("skip.txt", "test_a.py::test_a[postgres]")
    suite.run("--gpushard-disabled=skip.txt").assert_outcomes(failed=1, skipped=1)
    assert "postgres" not in suite.receipt_paths()[0].read_text()
    gpushard("merge", "--html=report.html")
    assert "pytest test_a.py::test_b --" in (suite.path / "report.html").read_text()
