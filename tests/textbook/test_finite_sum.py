import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fasthuber

from .. import reference
from .replay import SAMPLINGS, SCHEDULES, assert_close, path

X, y, _ = reference.problem(30, 4)
constants = reference.lipschitz(X)
w0 = np.linspace(-1, 1, 4)


def huber_term(w, i):
    r = -y[i]
    for j in range(len(w)):
        r += X[i, j] * w[j]
    return min(max(r, -1.0), 1.0) * X[i]


@pytest.mark.parametrize("term", [huber_term, numba.njit(huber_term)], ids=["python", "numba"])
@pytest.mark.parametrize("sampling", [*SAMPLINGS, fasthuber.AliasTable(np.arange(30, 60))])
@pytest.mark.bounds
def test_equals_the_reference(term, sampling):
    for schedule, size in zip(SCHEDULES, [1, 7, 30, 1], strict=True):
        settings = {"sampling": sampling, "schedule": schedule, "batch_size": size, "epochs": 3}
        result = fasthuber.finite_sum_sgd(term, constants, w0, random_state=2, **settings)
        assert_close(result.coef, path(X, y, w0=w0, random_state=2, **settings)[-1, :-1])
        assert (result.objective, result.intercept, result.n_accesses) == (None, 0.0, 90)
    assert_array_equal(w0, np.linspace(-1, 1, 4))


def test_records_and_callback():
    def stop(record, _):
        return record["epoch"] >= 1

    result = fasthuber.finite_sum_sgd(huber_term, constants, w0, record_every=0.5, callback=stop)
    assert [(r["epoch"], r["objective"]) for r in result.history] == [
        (k / 2, None) for k in (0, 1, 2)
    ]
    assert result.n_steps == 30


def test_importance_sampling_skips_terms_with_a_zero_constant():
    seen = set()
    fasthuber.finite_sum_sgd(lambda w, i: seen.add(i) or w, [1, 0, 2, 0], [1.0], random_state=0)
    assert seen == {0, 2}
    assert fasthuber.finite_sum_sgd(lambda w, i: [1.0], [0, 0], [5.0]).coef == [5.0]


@pytest.mark.parametrize("term", [lambda w, i: -1e200 * w, lambda w, i: w * np.nan])
def test_divergence(term):
    with pytest.raises(fasthuber.DivergenceError, match="epoch 1"):
        fasthuber.finite_sum_sgd(term, [1, 1, 1], [1.0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, [1], [0.0]), "gradient must be callable"),
        ((lambda w, i: [1.0], [1], [0.0, 0.0]), r"gradient\(w, 0\) must return 2 values"),
        ((lambda w, i: 1.0, [1], [0.0, 0.0]), r"gradient\(w, 0\) must return 2 values"),
        ((lambda w, i: w[:, None], [1], [0.0, 0.0]), r"gradient\(w, 0\) must return 2 values"),
        ((huber_term, [1, -1], w0), "lipschitz is negative.*row 1"),
        ((huber_term, [1, np.inf], w0), "lipschitz contains infinity at row 1"),
        ((huber_term, [], w0), "lipschitz is empty"),
        ((huber_term, constants, [0, np.nan]), "w0 contains NaN at position 1"),
        ((huber_term, constants, np.eye(2)), "w0 must be 1-D"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fasthuber.finite_sum_sgd(*arguments)


def test_an_objective_is_recorded():
    options = {"sampling": "cyclic", "schedule": "inverse", "epochs": 2, "record_every": 1}
    found = fasthuber.finite_sum_sgd(
        lambda w, i: w - i, [1, 1, 1], [0.0], objective=lambda w: (w[0] - 1) ** 2 + 3, **options
    )
    assert [record["objective"] for record in found.history] == pytest.approx([4, 3, 3])
    assert found.objective == pytest.approx(3)
