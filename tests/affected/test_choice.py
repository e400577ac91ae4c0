"""Which tests each kind of edit selects. One real run makes the record for all of them."""

import gzip
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.affected.choice import Choice
from pytest_gpushard.affected.outline import outline
from pytest_gpushard.affected.record import VERSION, Records, load_record
from pytest_gpushard.affected.tree import list_tree
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.merge_api import Refreshed
from pytest_gpushard.settings import Settings
from tests.affected.project import ALWAYS, FILES
from tests.git import git

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")

CORE, CONFIG, TESTS = "lib/core.py", "lib/config.py", "tests/test_a.py"
OTHER, CONFTEST = "tests/other/test_b.py", "tests/conftest.py"
EVERYTHING = "everything"
AUTOUSE = "import pytest\n@pytest.fixture(autouse=True)\ndef new(): pass\n"
LONG_CHAIN = "".join(f"def f{n}(): f{n + 1}()\n" for n in range(1200))
LONG_CHAIN += "import gc\ndef f1200(): gc.disable()\nf0()"
NAMED_MARK = "import pytest\ngpu = pytest.mark.skipif(False)\n@gpu\ndef test_new(): pass"

# The file, the old text or "" to append, the new text, and the tests that must then run.
EDITS = {
    "prose": ("README.md", "Words", "Others", ""),
    "comment": (CORE, "# plainly", "# simply\n\n", ""),
    "docstring": (CORE, '"""Add."""', '"""Sum."""', ""),
    "body": (CORE, "a + b", "b + a", "add hot hot_again"),
    "default": (CORE, "b=1", "b=2", "add hot hot_again"),
    "unused function": (CORE, "return 0", "return 1", ""),
    "renamed and patched": (CORE, "def never", "def seldom", "patch"),
    "new function": (CORE, "", "def new(): pass", ""),
    "constant": (CONFIG, "WIDTH = 4", "WIDTH = 5", "width size getattr"),
    "unused constant": (CONFIG, "UNUSED = 0", "UNUSED = 1", "getattr"),
    "rebound constant": (CONFIG, "", "AREA = 0", "size getattr"),
    "moved statement": (CONFIG, "", "DEPTH = 2", "size getattr"),
    "star import": ("lib/star.py", "7", "8", "star"),
    "import": (CORE, "AREA as", "DEPTH as", "size"),
    "shadowed builtin": (CORE, "", "int = float", "memo_1 memo_2"),
    "patched from outside": (OTHER, "", "import lib\nlib.core.SIZE = 0", "size"),
    "called at import": (CORE, "return 10", "return 0", "computed"),
    "registered": (CORE, "", "@register\ndef new(): pass", "registry registered"),
    "body of a registered": (CORE, "return 11", "return 0", "registered"),
    "decorator": (CORE, "@register\n", "", "registry registered"),
    "memoized callee": (CORE, "return int(", "return float(", "memo_1 memo_2"),
    "memoized file": ("cached.txt", "2", "0", "memo_1 memo_2"),
    "cached by hand": (CORE, "return 12", "return 0", "hand_1 hand_2"),
    "cached attribute": (CORE, "return 15", "return 0", "filled_1 filled_2"),
    "class attribute": (CORE, "SIDES = 3", "SIDES = 4", "sides filled_1 filled_2"),
    "kernel": (CORE, "return callee()", "return 0", "kernel"),
    "kernel's callee": (CORE, "return BLOCK", "return 0", "kernel"),
    "kernel's constant": (CORE, "BLOCK = 64", "BLOCK = 32", "kernel"),
    "shared fixture": (CORE, "return 13", "return 0", "shared_1 shared_2"),
    "its teardown": (CORE, "return 14", "return 0", "shared_1 shared_2"),
    "late import": ("lib/lazy.py", "IDLE = 6", "IDLE = 1 / 0", "late_1 late_2"),
    "emptied cache": (CORE, "_KEPT = {}", "_KEPT = ()", "hand_1 hand_2 forget"),
    "decorated, and never run": ("lib/backend.py", "add(1)", "add(2)", ""),
    "data": ("data.txt", "1", "0", "data"),
    "data read at import": ("cases.txt", "3", "0", "cases"),
    "subclass": (TESTS, "VALUE = 2", "VALUE = 0", "value"),
    "helper": (OTHER, "return 1", "return 0", "b"),
    "mark for a file": (OTHER, "", "pytestmark = []", "b c"),
    "fixture in a file": (OTHER, "", AUTOUSE, "b c"),
    "new conftest": ("tests/other/conftest.py", "", AUTOUSE, "b c"),
    "new test file": ("tests/test_new.py", "", "def test(): pass", ""),
    "test with a named mark": (OTHER, "", NAMED_MARK, ""),
    "kernel of another compiler": (CORE, "", "import cute\n@cute.kernel\ndef new(): pass", ""),
    "script": ("tools/script.py", "", "import os\nos.nice(0)", ""),
    "base within its own name": (OTHER, "", "class A(A.B): pass\nA.make()", EVERYTHING),
    "long chain of calls": (OTHER, "", LONG_CHAIN, EVERYTHING),
    "hook": (CONFTEST, "(config): pass", "(config): return", EVERYTHING),
    "new hook": (CONFTEST, "", "def pytest_runtest_setup(): pass", EVERYTHING),
    "library's state": (OTHER, "", "import os\nos.environ['A'] = 'b'", EVERYTHING),
    "library's switch": ("tests/test_new.py", "", "import gc\ngc.disable()", EVERYTHING),
    "Triton's switch": (OTHER, "", "import triton\ntriton.set_allocator(None)", EVERYTHING),
    "native source": ("op.cu", "native", "other", EVERYTHING),
    "file that nothing opened": ("model.npy", "0", "1", EVERYTHING),
    "syntax error": (CONFIG, "", "def (", EVERYTHING),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    for name, text in {**FILES, "pytest.ini": "[pytest]\npythonpath = ."}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))
    git("init", "-q", cwd=root)
    git("add", ".", cwd=root)
    only = "--disable-plugin-autoload", "-pxdist", "-prerunfailures", "-pgpushard"
    for command in (
        ("pytest", *only, "-n1", "--gpushard-select=affected"),
        ("pytest_gpushard", "merge", "--update-timings", "--run=newest"),
    ):
        subprocess.run([sys.executable, "-B", "-m", *command], cwd=root, check=True)
    return root, load_record(Settings(root))


def edited(recorded, folder, file, old, new):
    original, record = recorded
    root = shutil.copytree(original, folder / "copy")
    path = root / file
    path.parent.mkdir(exist_ok=True)
    text = path.read_text() if path.exists() else ""
    assert old in text
    path.write_text(text.replace(old, new) if old else f"{text}\n{new}\n")
    return Choice(record, root, list_tree(root), None)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_selects_just_the_tests_that_it_can_affect(recorded, tmp_path, edit):
    *change, expected = EDITS[edit]
    choice = edited(recorded, tmp_path, *change)
    assert bool(choice.everything) == (expected == EVERYTHING), choice.everything
    keys = [(file, name) for file, names in choice.record.tests.items() for name in names]
    keys += (tuple(key.split("::", 1)) for key in choice.record.others)
    reasons = {
        name.rpartition("test_")[2].partition("[")[0]: choice.reason(f, name) for f, name in keys
    }
    selected = {name: reason for name, reason in reasons.items() if reason}
    assert selected.keys() == (
        reasons.keys() if choice.everything else {*expected.split(), *ALWAYS}
    ), selected


def test_a_reason_names_the_change_and_the_code_that_it_reaches(recorded, tmp_path):
    choice = edited(recorded, tmp_path, CONFIG, "DEPTH = 2", "DEPTH = 3")
    reason = "DEPTH in lib/config.py has changed, which size depends on"
    assert choice.reason(TESTS, "test_size") == reason
    assert choice.reason(TESTS, "test_new") == "it is new"


@given(st.sampled_from([name for name in FILES if name.endswith(".py")]), st.data())
def test_comments_and_blank_lines_change_no_digest(name, data):
    lines = textwrap.dedent(FILES[name]).splitlines()
    before, _ = outline("\n".join(lines).encode(), name, "")
    for place in data.draw(st.lists(st.integers(0, len(lines)))):
        lines.insert(place, data.draw(st.sampled_from(["", "# words", "    # x = 1"])))
    after, _ = outline("\r\n".join(lines).encode(), name, "")
    assert [each.digest for each in after.units] == [each.digest for each in before.units]


@pytest.mark.parametrize("lost", [{"traces": ()}, {"code": {}}, {"modules": {}}], ids=str)
def test_a_record_that_has_lost_entries_is_refused(recorded, tmp_path, lost):
    document = Records({"default": recorded[1]._replace(**lost)})
    data = gzip.compress(Refreshed.of(document, VERSION, "").data)
    (tmp_path / "gpushard-inputs.json.gz").write_bytes(data)
    with pytest.raises(GpushardError, match="lacks entries"):
        load_record(Settings(tmp_path))


def test_the_first_form_of_the_record_keeps_opening(tmp_path):
    pinned = (Path(__file__).parents[1] / "released/inputs.json").read_bytes()
    (tmp_path / "gpushard-inputs.json.gz").write_bytes(gzip.compress(pinned))
    record = load_record(Settings(tmp_path))
    assert record.tests == {"test_a.py": {"test_double": 0, "test_other": 1}}
    assert [each.label for each in record.modules["lib.py"].units] == ["WIDTH", "double", "double"]
