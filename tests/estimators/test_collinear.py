"""Columns that are collinear, or nearly so."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from fasthuber import FastHuberRegressor
from tests import judge


@pytest.mark.parametrize(
    "options", [{}, {"positive": True}, {"alpha": 1e-3, "l1_ratio": 1}], ids=str
)
@pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)
@pytest.mark.parametrize("levels", [(2, 2), (3, 7, 2), (70, 2, 5)], ids=str)
def test_many_rows_of_collinear_one_hots(layout, levels, options):
    """Few distinct values make rounding errors add up, along directions that X doesn't have."""
    rng = np.random.default_rng(0)
    codes = [rng.integers(k, size=150_000) for k in levels]
    codes[0].sort()
    X = np.hstack([np.eye(k)[code] for k, code in zip(levels, codes, strict=True)])
    y = (rng.random(len(X)) < 0.4 + 0.2 * X[:, -1]) * 1.0
    model = FastHuberRegressor(**options).fit(layout(X), y)
    assert np.abs(model.coef_).max() < 2 and model.n_iter_ < 15
    rows, counts = np.unique(
        np.c_[np.transpose(codes), y], axis=0, return_index=True, return_counts=True
    )[1:]
    assert judge.excess(model, X[rows], y[rows], counts) <= 1e-6


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_raw_powers_of_a_year(degree):
    rng = np.random.default_rng(0)
    years = rng.integers(1950, 2025, 30_000) * 1.0
    y = np.sin(years / 12) + 0.1 * rng.standard_t(2, len(years))
    dummies = np.eye(3)[np.arange(30_000) % 3]
    raw, nice = (np.c_[np.vander(t, degree + 1), dummies] for t in (years, (years - 1990) / 20))
    model, expected = FastHuberRegressor().fit(raw, y), FastHuberRegressor().fit(nice, y)
    assert_allclose(model.predict(raw), expected.predict(nice), atol=1e-3)


@pytest.mark.parametrize("alpha", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize("positive", [False, True])
def test_a_faint_lasso_on_one_hots(alpha, positive):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(k)[rng.integers(k, size=200)] for k in (5, 4)])
    y = 1000 * (X @ rng.normal(size=9) + 0.1 * rng.standard_t(2, 200))
    model = FastHuberRegressor(alpha=alpha, l1_ratio=1, positive=positive).fit(X, y)
    assert model.n_iter_ < 30 and judge.excess(model, X, y) <= 1e-6


def trips(duration):
    """One-hots beside a start and an end time, and the same with the duration in their place."""
    rng = np.random.default_rng(0)
    hot = sp.csr_array((np.ones(20_000), rng.integers(3000, size=20_000), np.arange(20_001)))
    start, length = 1.6e9 + rng.uniform(0, 1e8, 20_000), rng.exponential(duration, 20_000)
    y = hot @ rng.normal(size=3000) + 3 * length / duration + rng.normal(size=20_000)
    raw, nice = np.c_[start, start + length], np.c_[start - 1.6e9, length]
    return sp.hstack([hot, raw], format="csr"), sp.hstack([hot, nice], format="csr"), y


@pytest.mark.parametrize("duration", [3, 1000])
@pytest.mark.parametrize("options", [{}, {"alpha": 1e-5}, {"alpha": 1e-5, "l1_ratio": 1}], ids=str)
def test_two_timestamps_in_wide_data(duration, options, compiled):
    raw, nice, y = trips(duration)
    model, expected = (FastHuberRegressor(**options).fit(X, y) for X in (raw, nice))
    assert np.std(model.predict(raw) - expected.predict(nice)) < 0.01
    assert model.n_iter_ < 100


def test_what_cannot_be_resolved_is_not_called_converged():
    raw, _, y = trips(0.1)
    with pytest.warns(ConvergenceWarning):
        FastHuberRegressor(alpha=1e-4, delta=1.5, solver="sdca", tol=1e-4, max_iter=60).fit(raw, y)


@pytest.mark.parametrize("alpha", [0, 1e-5])
def test_a_sum_of_dense_columns_in_wide_data(alpha):
    _, nice, y = trips(1000)
    summed = sp.hstack([nice, nice[:, [-1]] + nice[:, [-2]], nice[:, [-1]]], format="csr")
    model, expected = (FastHuberRegressor(alpha=alpha).fit(X, y) for X in (summed, nice))
    assert np.std(model.predict(summed) - expected.predict(nice)) < 0.01
    assert np.abs(model.coef_[-4:]).max() < 1
