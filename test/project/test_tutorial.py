"""The manual's code and commands print what it shows, and the files that the tutorial quotes hold what it quotes."""

import re
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "tutorial.md").read_text()
COMMANDS = re.findall(r"(?s)```sh\n([^`]*)```\n\n```\w+\n(.*?)```", PAGE)
QUOTES = re.findall(r"(?s)\]\(([\w./]+)\):\n\n```\w+\n(.*?)```", PAGE.partition("## Partitioning")[0])


def check_page(name, capsys, heading="# "):
    text, names = (DOCS / name).read_text().partition(heading)[2], {}
    blocks = re.findall(r"(?s)```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text)
    for code, output in blocks:
        exec(compile(code, "tutorial.py", "exec"), names)
        assert capsys.readouterr().out == output
    return len(blocks)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert check_page("tutorial.md", capsys) > 5
    assert "<html" in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_planning_a_70b_model(capsys):
    assert check_page("auto-sharding.md", capsys, "## A 70B model") == 2


def test_memory_budgets(capsys):
    assert check_page("memory.md", capsys) == 2


def holds(text, excerpt):
    """Whether the excerpt's lines are in the text, in order. `…` stands for anything."""
    lines = (re.escape(line.strip()).replace("…", r"[^\n]*") for line in excerpt.splitlines())
    return re.search(".*?".join(lines), text, re.DOTALL)


@pytest.mark.parametrize("index", range(5))
def test_a_command(index):
    command, shown = COMMANDS[index]
    done = subprocess.run(command, shell=True, cwd=DOCS / "examples", capture_output=True, text=True)
    assert len(COMMANDS) == 5 and holds(done.stdout + done.stderr, shown), done


def test_the_quoted_files():
    assert len(QUOTES) == 3 and [path for path, quote in QUOTES if not holds((DOCS / path).read_text(), quote)] == []
