"""What every command has in common."""

import io
import os
import pty
import re
import subprocess
import sys

import click
import pytest

from pytest_gpushard.cli import main
from pytest_gpushard.command import counting, warn, working


def commands(command=main, path="gpushard"):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


@pytest.mark.parametrize("path", [path for path, _ in commands()])
def test_help_ends_in_an_example(gpushard, path):
    last_paragraph = gpushard(*path.split()[1:], "--help").output.strip().rpartition("\n\n")[2]
    assert last_paragraph.lstrip().startswith("Example")
    assert path in last_paragraph


def on_a_terminal(*arguments, **environ):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pytest_gpushard", *arguments]
    variables = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    subprocess.run(command, stdout=theirs, stderr=theirs, env=variables | environ, check=True)
    output = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    return output


def test_progress_and_colour_are_for_terminals(suite, gpushard):
    suite.files(1, 1)
    suite.run("--gpushard")
    shown = on_a_terminal("merge")
    assert re.search(r"Reading receipts +\[-+\] +0/1", shown)
    assert "Updating the history ..." in shown
    assert "\x1b[32m" in shown
    assert "\x1b[32m" not in on_a_terminal("merge", NO_COLOR="1")
    logged = gpushard("merge").output
    assert "\x1b" not in logged
    assert "Reading" not in logged


def into_a_closed_pipe(*arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "pytest_gpushard", *arguments]
    with os.fdopen(writer) as pipe:
        return subprocess.run(command, stdout=pipe, stderr=pipe, check=False).returncode


@pytest.mark.parametrize(("option", "exit_code"), [("--gpushard", 0), ("--shard=1/2", 3)])
def test_a_closed_pipe_costs_a_merge_neither_its_files_nor_its_exit_code(suite, option, exit_code):
    suite.files(2, 1)
    suite.run(option)
    assert into_a_closed_pipe("merge", "--html=r.html", "--junit=r.xml") == exit_code
    assert "</html>" in (suite.path / "r.html").read_text(encoding="utf-8")
    assert "<testcase" in (suite.path / "r.xml").read_text(encoding="utf-8")


@pytest.mark.parametrize(("argument", "exit_code"), [("--version", 0), ("no-such-command", 2)])
def test_a_closed_pipe_changes_no_exit_code(argument, exit_code):
    assert into_a_closed_pipe(argument) == exit_code


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """Return the lines that are left on the screen."""
        screen, row, column = [""] * 10, 0, 0
        for token in re.findall(r"\x1b\[[?0-9]*[A-Za-z]|.|\n", self.getvalue()):
            if token == "\r":
                column = 0
            elif token == "\n":
                row, column = row + 1, 0
            elif token == "\x1b[A":
                row -= 1
            elif token == "\x1b[K":
                screen[row] = screen[row][:column]
            elif len(token) == 1:
                screen[row] = screen[row][:column] + token + screen[row][column + 1 :]
                column += 1
        return "\n".join(screen).rstrip().splitlines()


def test_progress_leaves_only_the_warnings_on_a_terminal(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    for name in counting(["a", "b"], "Reading receipts"):
        warn(name)
    with working("Writing a file with a very long name"):
        warn("c")
    with pytest.raises(KeyError), working("Failing"):
        raise KeyError
    assert list(counting([], "Reading nothing")) == []
    assert "1/2" in terminal.getvalue()
    assert terminal.lines() == [f"gpushard: warning: {name}" for name in "abc"]
