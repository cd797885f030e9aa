"""`converged_` against a fit by QR, across condition numbers and fill values."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse as sp

from fasthuber import FastHuberRegressor, LeverageWarning
from tests import judge
from tests.estimators.test_optimum import words

dense_and_csr = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)


def excess_over_qr(model, X, same_span, y):
    """By reweighted least squares on an orthonormal basis of well-conditioned columns."""
    Q, delta = np.linalg.qr(np.c_[same_span, np.ones(len(y))])[0], model.delta_
    best = np.zeros(len(y))
    for _ in range(150):
        roots = np.sqrt(delta / np.maximum(np.abs(best - y), delta))
        best = Q @ np.linalg.lstsq(Q * roots[:, None], y * roots)[0]
    fitted = (X.astype(np.longdouble) @ model.coef_ + model.intercept_).astype(float)
    gap = judge.rises(best - y, fitted - best, delta).mean()
    return gap / np.mean(np.clip(best - y, -delta, delta) ** 2 / 2)


def quietly(X, y, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = FastHuberRegressor(**options).fit(X, y)
    assert model.converged_ != any("Convergence" in w.category.__name__ for w in caught)
    return model


@dense_and_csr
@pytest.mark.parametrize("n", [200, 20_000])
@pytest.mark.parametrize("digits", [2, 5, 7, 9, 11])
def test_condition_numbers(layout, n, digits):
    rng = np.random.default_rng([n, digits])
    Z = rng.normal(size=(n, 6))
    X = Z * np.logspace(0, -digits, 6) @ np.linalg.qr(rng.normal(size=(6, 6)))[0]
    y = Z.sum(axis=1) + rng.standard_t(2, n)
    model = quietly(layout(X), y, tol=1e-4)
    assert model.converged_ and excess_over_qr(model, X, X, y) <= 1e-4


@dense_and_csr
@pytest.mark.parametrize("share", [0.01, 0.1, 0.6])
@pytest.mark.parametrize("fill", [-9999.0, 1e8, 1e11, 1e14, 9.97e36])
def test_fill_values(layout, share, fill):
    """Past what float64 can resolve, the fit must say so."""
    rng = np.random.default_rng(0)
    X, filled = rng.normal(size=(1500, 3)), rng.random(1500) < share
    y = X @ [1, -2, 3] + rng.normal(size=1500)
    X[filled] = fill
    model = quietly(layout(X), y, delta=1.0)
    assert model.converged_ or abs(fill) > 1e11
    if model.converged_:
        assert excess_over_qr(model, X, np.c_[X[:, 0], np.diff(X)], y) <= 1e-5


@pytest.mark.parametrize("degree", [3, 4])
@pytest.mark.parametrize("first", [1900, 1995])
def test_powers_of_a_few_years(degree, first):
    years, powers = np.arange(first, first + 30.0)[:, None], np.arange(1, degree + 1)
    y = np.sin(years[:, 0] / 4)
    model = quietly(years**powers, y, delta=0.3)
    assert model.converged_
    assert excess_over_qr(model, years**powers, (years - first - 15) ** powers, y) <= 1e-5


@pytest.mark.parametrize(("n", "d"), [(1199, 300), (1200, 300), (2399, 600)])
def test_smooth_spectra_have_no_cliff(n, d):
    rng = np.random.default_rng(0)
    bands = np.sinc(25 * (np.linspace(0, 1, d) - rng.random((30, 1))))
    X = rng.random((n, 30)) @ bands + 1e-4 * rng.normal(size=(n, d))
    model = FastHuberRegressor(delta=0.2).fit(X, X[:, d // 2] + 0.1 * rng.standard_t(3, n))
    assert model.history_[-1]["n_accesses"] < 1500 * n


@pytest.mark.parametrize("absent", [0.0, 0.02])
def test_near_collinear_dense_columns_in_wide_data(absent):
    (X, y), rng = words(12_000, 7000), np.random.default_rng(1)
    start, length = rng.uniform(1.7e9, 1.73e9, 12_000), rng.exponential(30, 12_000)
    times = np.c_[start, start + length] * (rng.random((12_000, 1)) >= absent)
    with pytest.warns(LeverageWarning, match="column 700") if absent else nullcontext():
        model = FastHuberRegressor(alpha=1e-4).fit(sp.hstack([X, times], "csr"), y + length / 5)
    assert model.coef_[-1] == pytest.approx(0.2, abs=0.01)
