"""Inputs on which other libraries are known to fail, and the ends of the allowed ranges."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import fasthuber

from .. import reference
from .replay import assert_close, check_sgd, point

X, y = reference.basic()
dense_and_csr = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)
both = pytest.mark.parametrize("method", ["sgd", "gradient_descent"])


def fit(method, X, y, **settings):
    own = {"random_state": 0, "epochs": 100} if method == "sgd" else {"epochs": 400}
    return getattr(fasthuber, method)(X, y, **own | settings)


@both
@dense_and_csr
def test_an_offset_is_fitted_alike_on_dense_and_sparse_data(method, layout):
    result = fit(method, layout(X), y + 10, fit_intercept=True)
    assert_allclose(point(result), [1, -2, 3, 10], atol=0.1)
    assert_close(point(result), point(fit(method, X, y + 10, fit_intercept=True)))


@both
@dense_and_csr
def test_points_on_a_line(method, layout):
    x = np.linspace(0, 1, 4)
    assert_allclose(fit(method, layout(x[:, None]), x).coef, [1], rtol=1e-12)


@both
@dense_and_csr
def test_constant_targets(method, layout):
    result = fit(method, layout(X), np.full(500, 7.0), fit_intercept=True)
    assert_allclose(point(result), [0, 0, 0, 7], atol=1e-12)


@both
def test_noise_free_float32(method):
    single = X.astype(np.float32)
    assert_allclose(fit(method, single, single @ np.float32([1, -2, 3])).coef, [1, -2, 3], 1e-6)


@dense_and_csr
@pytest.mark.parametrize(
    ("method", "settings"),
    [("sgd", {}), ("gradient_descent", {}), ("gradient_descent", {"step": "line_search"})],
)
def test_the_size_of_an_outlier_does_not_matter(method, settings, layout):
    fits = [fit(method, layout(X), np.append(y[:-1], size), **settings) for size in (1e3, 1e15)]
    assert_close(fits[1].coef, fits[0].coef)
    assert_allclose(fits[1].coef, [1, -2, 3], atol=0.1)


@dense_and_csr
def test_columns_of_ones_zeros_and_duplicates(layout):
    wide = np.column_stack([X, np.ones(500), np.zeros(500), X[:, 0]])
    plain = fit("gradient_descent", X, y, fit_intercept=True)
    result = fit("gradient_descent", layout(wide), y, fit_intercept=True)
    assert_close(wide @ result.coef + result.intercept, X @ plain.coef + plain.intercept)
    assert result.coef[4] == 0


@dense_and_csr
def test_the_intercept_is_not_penalised(layout):
    result = fit("sgd", layout(X), y + 100, fit_intercept=True, alpha=100.0, epochs=200)
    assert np.abs(result.coef).max() < 0.02
    assert abs(result.intercept - 100) < 1


@both
@dense_and_csr
def test_equal_weights_are_no_weights(method, layout):
    weighted = fit(method, layout(X), y, sample_weight=np.full(500, 1 / 500))
    assert_close(weighted.coef, fit(method, X, y).coef)


@dense_and_csr
def test_a_few_heavy_rows(layout):
    counts = np.where(np.arange(500) < 5, 1000, 1)
    best = fit("gradient_descent", X.repeat(counts, 0), y.repeat(counts), epochs=2000).coef
    assert_close(
        fit("gradient_descent", layout(X), y, sample_weight=counts, epochs=2000).coef, best
    )
    check_sgd(layout, X, y, sample_weight=counts)


def test_sums_over_a_million_float32_rows_are_float64():
    single = np.random.default_rng(0).normal(size=(1_000_000, 4)).astype(np.float32)
    single[:, 0] = 1000 + single[:, 0] / 1000
    double, w = single.astype(np.float64), np.array([0.01, 1, 1, 1])
    targets = double[:, 1]
    assert_close(fasthuber.objective(single, targets, w), reference.objective(double, targets, w))
    assert_close(
        fasthuber.gradient(single, targets, w)[0], reference.gradient(double, targets, w)[0]
    )


@both
@pytest.mark.parametrize("delta", [1e200, np.finfo(float).max])
def test_a_huge_threshold_gives_least_squares(method, delta):
    assert_array_equal(fit(method, X, y, delta=delta).coef, fit(method, X, y, delta=1e6).coef)


@both
@pytest.mark.parametrize("size", [2.0**-330, 2.0**330])
def test_features_of_extreme_size(method, size):
    assert_close(fit(method, X * size, y).coef * size, fit(method, X, y).coef)


def test_a_line_search_that_keeps_doubling_stays_finite():
    result = fasthuber.gradient_descent([[1e-158]], [1.0], step="line_search", epochs=1100)
    assert np.isfinite(result.step)
    assert result.objective < 0.5


def test_a_sparse_step_never_visits_all_columns():
    """At one visit a step, these 10**12 visits would not end."""
    n, d = 500_000, 2_000_000
    one_hot = sp.csr_array((np.ones(n), 4 * np.arange(n), np.arange(n + 1)), shape=(n, d))
    settings = {"alpha": 1e-6, "average": True, "sampling": "cyclic", "epochs": 1}
    coef = fasthuber.sgd(one_hot, np.ones(n), **settings).coef
    assert_array_equal(np.flatnonzero(coef), one_hot.indices)
