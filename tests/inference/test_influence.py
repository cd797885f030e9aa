"""The sandwich against formulas, and against the spread of estimates over many samples."""

import dask
import dask.array as da
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor, fit_many
from tests.marks import slow
from tests.reference import basic


def skewed(n, seed=0):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.integers(2, size=n), rng.normal(size=n)]
    return X, rng.lognormal(3, 1.1, n) * np.exp(X @ [0.1, 0.3]) * (rng.random(n) > 0.4)


@pytest.mark.parametrize("kind", [FastHuberRegressor, slow(FastMMRegressor)])
def test_the_error_of_an_intercept_under_skewed_noise_equals_its_spread(kind):
    tables = []
    for seed in range(100):
        X, y = skewed(1500, seed)
        if kind is FastMMRegressor:
            y = np.random.default_rng([seed, 1]).exponential(size=1500) ** 1.5
        tables.append(kind(tol=1e-4).fit(X, y).summary(X, y))
    spread, error = np.std([t.params[0] for t in tables]), np.mean([t.bse[0] for t in tables])
    assert error == pytest.approx(spread, rel=0.15)


def test_a_threshold_that_is_given_is_known():
    X, y = skewed(800)
    model = FastHuberRegressor(delta=20.0, tol=1e-12).fit(X, y)
    A, r = np.c_[np.ones(800), X], model.predict(X) - y
    inliers = A[np.abs(r) <= 20]
    influence = (A * np.clip(r, -20, 20)[:, None]) @ np.linalg.inv(inliers.T @ inliers)
    leverages = np.sum(A @ np.linalg.inv(inliers.T @ inliers) * A, axis=1) * (np.abs(r) <= 20)
    assert_allclose(
        model.summary(X, y).cov_params(), influence.T / (1 - leverages) @ influence, 1e-3
    )


@pytest.mark.parametrize("n", [25, 200, 801])
@pytest.mark.filterwarnings("ignore:Fewer than")
def test_fit_many_has_the_same_errors(n):
    (X, y), counts = skewed(n), np.arange(n) % 3 + 1
    model = FastHuberRegressor(tol=1e-12).fit(X, y, counts)
    for weight_type in "frequency", "probability":
        fits = fit_many(X, y, sample_weight=counts, weight_type=weight_type, tol=1e-12)
        summary = model.summary(X, y, sample_weight=counts, weight_type=weight_type)
        assert_allclose(fits.bse[0], summary.bse, rtol=1e-4)
        assert_allclose(fits.conf_int()[0], summary.conf_int(), rtol=0.01)


def test_a_quantile_has_a_density_for_each_row():
    x = np.repeat([0.0, 1.0], 4000)
    y = (1 + 99 * x) * np.random.default_rng(0).normal(size=8000)
    errors = FastQuantileRegressor().fit(x[:, None], y).summary(x[:, None], y).bse
    assert_allclose(errors, np.sqrt(np.pi / 2 / 4000) * np.array([1, 100]), rtol=0.15)


@pytest.mark.parametrize("factor", [1e3, 1e9])
def test_rows_that_mm_rejects_leave_its_errors_alone(factor):
    X, y = basic()
    clean = FastMMRegressor().fit(X[5:], y[5:]).summary(X[5:], y[5:]).bse
    X[:5, 0] = factor
    assert_allclose(FastMMRegressor().fit(X, y).summary(X, y).bse, clean, rtol=0.05)


def test_an_offset_among_many_columns():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 210)), rng.normal(size=2000)
    shifted = X + 1.7e9 * (np.arange(210) == 0)
    errors = [FastHuberRegressor().fit(A, y).summary(A, y).bse[1:] for A in (X, shifted)]
    assert_allclose(*errors, rtol=1e-3)


@pytest.mark.parametrize("clustered", [False, True])
def test_survey_weights_equal_weighted_least_squares_in_any_unit(clustered):
    (X, y), weights = basic(), np.random.default_rng(1).integers(500, 8000, 500)
    groups = np.arange(500) % 50 if clustered else None
    how = (
        {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
        if clustered
        else {"cov_type": "HC1"}
    )
    right = sm.WLS(y, sm.add_constant(X), weights=weights).fit(**how).bse
    model = FastHuberRegressor(delta=np.inf).fit(X, y, weights)
    for unit in 1, 1e-9:
        found = model.summary(
            X, y, sample_weight=unit * weights, groups=groups, weight_type="probability"
        )
        assert found.nobs == 500
        assert_allclose(found.bse, right, rtol=0.01)
    with pytest.raises(ValueError, match="need cov='sandwich'"):
        model.summary(X, y, sample_weight=weights, weight_type="probability", cov="classic")


@pytest.mark.parametrize("kind", [FastHuberRegressor, FastMMRegressor, FastQuantileRegressor])
def test_dask_gives_the_same_errors(kind):
    (X, y), groups = skewed(3000), np.arange(3000) % 97
    y = np.where(np.arange(3000) % 500 == 3, np.nan, y + np.sin(np.arange(3000)))
    model = kind(missing="drop").fit(X, y)
    lazy = [da.from_array(A, chunks=(700, -1)[: A.ndim]) for A in (X, y, groups)]
    with dask.config.set(scheduler="synchronous"):
        assert_allclose(model.summary(*lazy[:2]).bse, model.summary(X, y).bse, rtol=1e-6)
        found = model.summary(*lazy[:2], groups=lazy[2])
        with pytest.raises(ValueError, match="only one column"):
            model.summary(*lazy[:2], groups=np.c_[groups, groups])
    assert_allclose(found.bse, model.summary(X, y, groups=groups).bse, rtol=1e-6)
