"""Whatever a trial does to the real checkout is put back, and nothing else is touched."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_gpushard.bisect import undo

WAL = "c = sqlite3.connect('db'); c.executescript('pragma journal_mode=wal; create table {}(x)')\n"
KILLED = "os._exit(0)"
# What the checkout has besides its files, and what the trial does.
CASES = {
    "same size and time": ("", "os.replace('data/a', 'data/b')"),
    "link in a folder's place": (
        "",
        "shutil.rmtree('tree'); os.mkdir('tree'); open('tree/a', 'w')\n"
        "shutil.rmtree('tree'); os.symlink('data', 'tree')",
    ),
    "parent that is not empty": ("", "os.makedirs('data/c/d'); os.removedirs('data/c/d')"),
    "parent of a link": ("os.symlink('data/deep', 'link')", "open('link/../a', 'w')"),
    "hard link": ("os.link('data/a', 'same')", "open('data/a', 'w')"),
    "log of a database": (WAL.format("a") + KILLED, WAL.format("b") + "c.close()"),
    "killed with a database": (WAL.format("a") + "c.close()", WAL.format("b") + KILLED),
    "URI": ("", "sqlite3.connect('file:db?mode=rwc', uri=True).execute('create table a(x)')"),
}
if sys.platform == "linux":
    CASES["dir_fd"] = "", "os.remove('a', dir_fd=os.open('data', os.O_RDONLY))"


@pytest.fixture
def top(tmp_path):
    top = tmp_path.resolve() / "top"
    (top / "data/deep").mkdir(parents=True)
    (top / "tree").mkdir()
    for name in ("data/a", "data/b", "tree/x"):
        (top / name).write_text(name)
        os.utime(top / name, (5, 5))
    return top


@pytest.fixture
def saved(top):
    (folder := top.parent / "trials/saved").mkdir(parents=True)
    return str(folder)


def contents(top):
    return {path: path.is_file() and path.read_bytes() for path in top.rglob("*")}


def run(code, folder):
    command = sys.executable, "-c", f"import os, shutil, sqlite3\n{code}"
    subprocess.run(command, cwd=folder, check=True)


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_undone(top, saved, case):
    preparation, change = CASES[case]
    run(preparation, top)
    (copy := top.parent / "trials/copy").mkdir()
    before = contents(top)
    folder = os.open(top / "data", os.O_RDONLY)
    move = f"move_into(Copy({str(top)!r}, '', {str(copy)!r}, {saved!r})); os.chdir({str(top)!r})"
    run(f"from pytest_gpushard.bisect.inside import Copy, move_into\n{move}\n{change}", top)
    undo.put_back(saved, pytest.fail)
    is_the_same_folder = os.path.samestat(os.fstat(folder), (top / "data").stat())
    os.close(folder)
    assert contents(top) == before
    assert is_the_same_folder


@pytest.mark.parametrize("step", ["unlink", "copy2", "rmtree"])
def test_an_interrupt_waits_until_all_is_back(top, saved, monkeypatch, step):
    before, real = contents(top), getattr(undo, step)
    undo.save(str(top / "data/a"), saved, with_folders=False)
    (top / "data/a").write_text("new")

    def interrupt(*_, **__):
        monkeypatch.setattr(undo, step, real)
        raise KeyboardInterrupt

    monkeypatch.setattr(undo, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        undo.put_back(saved, pytest.fail)
    undo.put_back(saved, pytest.fail)
    assert contents(top) == before


def test_what_cannot_be_put_back_is_kept(top, saved, monkeypatch):
    undo.save(str(top / "tree/x"), saved, with_folders=False)
    (top / "tree/x").unlink()
    (top / "tree").rmdir()
    (top / "tree").touch()
    monkeypatch.setattr("tempfile.tempdir", str(top.parent))
    warnings = []
    undo.put_back(saved, warnings.append)
    (warning,) = warnings
    assert Path(warning.rpartition(" is in ")[2].removesuffix(".")).read_text() == "tree/x"
