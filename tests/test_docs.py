"""The code of the README, the manual and the examples runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    """A page's blocks build on each other."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), page.name, "exec"), {})


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_flight_delays():
    output = run("flight_delays.py")
    least_squares, *ours = map(float, re.findall(r"median error ([\d.]+)", output))
    assert output.count("converged: True") == len(ours) == 2 and max(ours) < least_squares


def test_big_data():
    errors = re.findall(r"worst coefficient ([\d.]+)", run("big_data.py"))
    assert len(errors) == 5 and max(map(float, errors)) < 0.1


def test_methods(tmp_path):
    run("methods.py", tmp_path)
    shown = re.findall(r"figures/(\w+\.png)", (ROOT / "docs/methods.md").read_text("utf-8"))
    assert {path.name for path in tmp_path.iterdir()} == set(shown)
