"""Programs written for earlier releases still run, with the results that they had."""

import json
from pathlib import Path

import pytest

from fasthuber._inference.influence import huber_influence
from tests.releases import program_0_1


def test_a_program_of_version_0_1(monkeypatch):
    """Its sandwich took the threshold as known. That was corrected, and nothing else has moved."""

    def known_threshold(problem, theta, delta, scale, estimated, size):
        return huber_influence(problem, theta, delta, scale, False, size)

    monkeypatch.setattr("fasthuber._estimators.huber.huber_influence", known_threshold)
    recorded = json.loads(Path(program_0_1.__file__).with_suffix(".json").read_text())
    assert program_0_1.results() == {
        name: pytest.approx(values, abs=1e-3) for name, values in recorded.items()
    }
