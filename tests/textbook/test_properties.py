"""What the theory promises, whatever the row order."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import fasthuber

from .. import reference
from .replay import SAMPLINGS, SCHEDULES, assert_close, orders, path, point

pytestmark = pytest.mark.filterwarnings("ignore:The run ended above")

X, y, weights = reference.problem()
eighths = st.integers(-32, 32).map(lambda k: k / 8)


@st.composite
def problems(draw):
    n, d = draw(st.integers(1, 12)), draw(st.integers(1, 6))
    X, y, w = (draw(arrays(float, shape, elements=eighths)) for shape in ((n, d), n, d))
    counts = draw(arrays(int, n, elements=st.integers(0, 3)).filter(np.any))
    loss = {"delta": draw(st.sampled_from([0.25, 1.0, 8.0])), "alpha": abs(draw(eighths))}
    return X, y, w, counts, loss


@pytest.mark.parametrize("sampling", ["importance", "uniform", "table"])
def test_a_step_is_unbiased(sampling):
    if sampling == "table":
        sampling = fasthuber.AliasTable(np.linspace(1, 9, len(y)))
    one_step = {"batch_size": len(y), "epochs": 1, "step": 1.0, "fit_intercept": True}
    moves = [
        point(fasthuber.sgd(X, y, sample_weight=weights, sampling=sampling, **one_step, **seed))
        for seed in ({"random_state": k} for k in range(500))
    ]
    expected = -np.append(*reference.gradient(X, y, np.zeros(X.shape[1]), sample_weight=weights))
    error = np.std(moves, axis=0) / np.sqrt(len(moves))
    assert np.all(np.abs(np.mean(moves, axis=0) - expected) <= 4 * error)
    assert error.max() < 0.05 * np.abs(expected).max()


def test_importance_sampling_moves_a_row_by_its_own_constant(layout):
    seen = []
    settings = {"schedule": "constant", "epochs": 1, "random_state": 0, "record_every": 1 / len(y)}
    fasthuber.sgd(layout(X), y, callback=lambda _, w: seen.append(w), **settings)
    constants = reference.lipschitz(X)
    (rows,) = orders("importance", constants, 0, 1)
    for i, before, after in zip(rows, seen[:-1], seen[1:], strict=True):
        assert_close(after, before - np.clip(X[i] @ before - y[i], -1, 1) * X[i] / constants[i])


def test_a_shuffled_batch_of_all_rows_is_gradient_descent():
    settings = {"epochs": 8, "schedule": "constant", "alpha": 0.1, "fit_intercept": True}
    expected = point(fasthuber.gradient_descent(X, y, **settings))
    for size in (len(y), 10**30):
        result = fasthuber.sgd(X, y, sampling="shuffle", batch_size=size, **settings)
        assert_close(point(result), expected)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_only_the_penalty_acts_on_zero_rows(layout, sampling):
    zeros, settings = layout(np.zeros((4, 2))), {"sampling": sampling, "w0": [1.0, 2.0]}
    assert_array_equal(fasthuber.sgd(zeros, np.ones(4), **settings).coef, [1, 2])
    shrink = {"alpha": 1.0, "step": 0.5, "schedule": "constant", "epochs": 1}
    assert_array_equal(fasthuber.sgd(zeros, np.ones(4), **settings, **shrink).coef, [1 / 16, 1 / 8])


@given(
    problems(),
    st.fixed_dictionaries(
        {
            "sampling": st.sampled_from(SAMPLINGS),
            "schedule": st.sampled_from(SCHEDULES),
            "batch_size": st.integers(1, 14),
            "average": st.booleans(),
            "epochs": st.integers(1, 3),
            "random_state": st.integers(0, 2**70),
        }
    ),
    st.sampled_from([np.asarray, sp.csr_array]),
)
def test_sgd_equals_the_reference(problem, settings, convert):
    X, y, w, counts, loss = problem
    settings = {"w0": w, "sample_weight": counts, "fit_intercept": True, **settings, **loss}
    result = fasthuber.sgd(convert(X), y, **settings)
    assert_allclose(point(result), path(X, y, **settings)[-1], rtol=1e-11, atol=1e-11)


@given(problems())
def test_integer_weights_equal_repeated_rows(problem):
    X, y, w, counts, loss = problem
    settings = {"w0": w, "fit_intercept": True, "epochs": 5, **loss}
    weighted = fasthuber.gradient_descent(X, y, sample_weight=counts, **settings)
    repeated = fasthuber.gradient_descent(X.repeat(counts, 0), y.repeat(counts), **settings)
    assert_allclose(point(weighted), point(repeated), rtol=0, atol=1e-12)
    assert_allclose(weighted.objective, repeated.objective, rtol=0, atol=1e-12)


@given(problems(), st.integers(-60, 60))
def test_the_fit_scales_with_the_targets_and_not_with_the_weights(problem, power):
    X, y, _, counts, loss = problem

    def fit(c):
        scaled = {"delta": c * loss["delta"], "sample_weight": c * counts}
        return point(fasthuber.sgd(X, c * y, alpha=loss["alpha"], random_state=0, **scaled))

    assert_array_equal(fit(2.0**power), 2.0**power * fit(1.0))


@given(problems(), eighths)
def test_the_objective_lies_between_its_tangent_and_its_quadratic_bound(problem, b):
    X, y, w, counts, loss = problem
    loss = {"sample_weight": counts, **loss}
    move = np.append(w[::-1], b) / 4
    slope = np.append(*fasthuber.gradient(X, y, w, b, **loss))
    after = fasthuber.objective(X, y, w + move[:-1], b + move[-1], **loss)
    gap = after - fasthuber.objective(X, y, w, b, **loss) - slope @ move
    L = fasthuber.lipschitz(X, fit_intercept=True, sample_weight=counts).mean() + loss["alpha"]
    assert -1e-11 <= gap <= L / 2 * move @ move + 1e-11


@given(problems(), st.sampled_from([None, "line_search"]))
def test_gradient_descent_never_climbs(problem, step):
    X, y, w, counts, loss = problem
    settings = {"w0": w, "sample_weight": counts, "step": step, "epochs": 10, **loss}
    history = fasthuber.gradient_descent(X, y, record_every=1, **settings).history
    assert np.diff([record["objective"] for record in history]).max() <= 1e-12
