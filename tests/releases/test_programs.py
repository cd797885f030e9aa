"""Programs written for earlier releases still run, after the changelog's upgrade steps."""

import json
from pathlib import Path

import pytest

from tests.releases import program_0_1, program_0_2


@pytest.mark.parametrize("program", [program_0_1, program_0_2], ids=["0.1", "0.2"])
def test_a_program_keeps_its_results(program):
    recorded = json.loads(Path(program.__file__).with_suffix(".json").read_text())
    expected = {name: pytest.approx(values, abs=1e-3) for name, values in recorded.items()}
    assert program.results() == expected
