"""Programs written for earlier releases still run, with the results that they had."""

import json
from pathlib import Path

import pytest

from fasthuber._inference.influence import huber_influence
from tests.releases import program_0_1, program_0_2


def recorded_results(program):
    recorded = json.loads(Path(program.__file__).with_suffix(".json").read_text())
    return {name: pytest.approx(values, abs=1e-3) for name, values in recorded.items()}


def test_a_program_of_version_0_1(monkeypatch):
    """Its sandwich took the threshold as known. That was corrected, and nothing else has moved."""

    def known_threshold(problem, theta, delta, scale, estimated, size):
        return huber_influence(problem, theta, delta, scale, False, size)

    monkeypatch.setattr("fasthuber._estimators.huber.huber_influence", known_threshold)
    assert program_0_1.results() == recorded_results(program_0_1)


def test_a_program_of_version_0_2():
    assert program_0_2.results() == recorded_results(program_0_2)
