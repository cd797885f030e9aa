"""Inputs on which regressions are known to fail, for every solver, dense and CSR."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from fasthuber import FastHuberRegressor
from tests import judge
from tests.reference import basic

pytestmark = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)
X, y = basic()


def fitted(X=X, y=y, weights=None, **options):
    return FastHuberRegressor(tol=1e-12, **options).fit(X, y, weights)


def same(model, X, expected, error):
    """Predictions agree, in units of B's noise."""
    assert model.converged_
    assert np.sqrt(np.mean((model.predict(X) - expected) ** 2)) < 0.1 * error


def test_timestamps(make, layout):
    i = np.arange(50.0)
    model = make().fit(layout(1.6e12 + 1000 * i[:, None]), 3 + 0.5 * i)
    assert model.converged_
    assert_allclose(model.coef_, [5e-4], rtol=1e-6)


@pytest.mark.parametrize("units", [(1, 1e3, 1e6), (1e-9, 1, 1e9)])
def test_units_of_columns(make, layout, units):
    model = make().fit(layout(X * units), y)
    same(model, X * units, fitted().predict(X), make.error)
    assert model.n_iter_ <= 2 * make().fit(layout(X), y).n_iter_


@pytest.mark.parametrize(("factor", "shift"), [(1e3, 0), (1e-12, 0), (1, 10), (1, 1e4), (-1, 1e9)])
def test_units_of_targets(make, layout, factor, shift):
    model, plain = make().fit(layout(X), y * factor + shift), fitted()
    same(model, X, plain.predict(X) * factor + shift, make.error * abs(factor))
    assert_allclose(model.scale_, plain.scale_ * abs(factor), rtol=make.error)


def test_four_points(make, layout):
    x = np.linspace(0, 1, 4)
    assert_allclose(make().fit(layout(x[:, None]), x).coef_, [1], atol=1e-6)


@pytest.mark.parametrize("outlier", [1e3, 1e15, 1e100])
def test_size_of_an_outlier_is_irrelevant(make, layout, outlier):
    model = make().fit(layout(X), np.append(outlier, y[1:]))
    same(model, X, fitted(y=np.append(100, y[1:])).predict(X), make.error)


def test_tied_ratings(make, layout):
    stars = np.clip(np.round(y / 3 + 4.7), 1, 5)
    assert np.mean(stars == 5) > 0.53
    model = make(alpha=0.01).fit(layout(X), stars)
    assert model.scale_ > 0.1
    assert model.score(X, stars) > 0.6


def test_noise_free_float32(make, layout):
    single = X.astype(np.float32)
    model = make().fit(layout(X).astype(np.float32), single @ np.float32([1, -2, 3]))
    assert_allclose(model.coef_, [1, -2, 3], atol=1e-6)


@pytest.mark.parametrize("level", [0.0, 7.1, 1e12])
def test_constant_target(make, layout, level):
    model = make().fit(layout(X), np.full(500, level))
    assert_allclose(model.coef_, 0, atol=1e-14 * level)
    assert_allclose(model.intercept_, level, rtol=1e-14)
    assert model.converged_ and model.scale_ == 0 and model.delta_ > 0 and model.n_iter_ >= 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_exact_line_with_an_outlier(make, layout):
    x = np.arange(20.0)[:, None]
    targets = np.append(2 * x[:-1], 900)
    with pytest.warns(UserWarning, match="Over half of the rows fit exactly.*delta.*not a mean"):
        model = make().fit(layout(x), targets)
    assert_allclose(model.coef_, [2], atol=1e-6)
    assert model.scale_ == 0
    flags = model.standardized_residuals(x, targets)
    assert np.isfinite(flags).all() and np.argmax(flags) == 19


def test_mostly_zero_targets(layout):
    claims = np.where(np.arange(500) % 5 == 0, np.exp(y / 3), 0.0)
    model = FastHuberRegressor().fit(layout(X), claims)
    assert model.converged_ and model.scale_ > 0 and model.coef_[2] > 0.05


@pytest.mark.parametrize("solver", ["sgd", "saga", "sdca", "newton"])
def test_one_iteration_is_reported(layout, solver):
    with pytest.warns(ConvergenceWarning, match=r"excess of (about )?\d.*max_iter"):
        model = FastHuberRegressor(solver=solver, alpha=1e-3, max_iter=1).fit(layout(X), y)
    assert not model.converged_ and model.n_iter_ == 1
    assert model.excess_ >= judge.excess(model, X, y)


def test_constant_and_duplicate_columns(make, layout):
    wide = np.c_[X, np.ones(500), np.zeros(500), np.full(500, 0.1), X[:, 0]]
    model = make().fit(layout(wide), y)
    same(model, wide, fitted().predict(X), make.error)
    assert_array_equal(model.coef_[3:6], 0)


def test_constant_column_serves_as_the_intercept(make, layout):
    wide = np.c_[X, np.ones(500)]
    model = make(fit_intercept=False).fit(layout(wide), y + 2)
    same(model, wide, fitted().predict(X) + 2, make.error)
    assert model.intercept_ == 0


def test_collinear_one_hots(make, layout):
    i = np.arange(500)
    wide = np.c_[X, np.eye(4)[i % 4], np.eye(5)[i % 5]]
    expected = fitted(wide[:, [0, 1, 2, 4, 5, 6, 8, 9, 10, 11]], y + i % 4)
    expected = expected.predict(wide[:, [0, 1, 2, 4, 5, 6, 8, 9, 10, 11]])
    same(make().fit(layout(wide), y + i % 4), wide, expected, make.error)


def test_huge_penalty(make, layout):
    model = make(alpha=1e12).fit(layout(X), y + 100)
    assert_allclose(model.coef_, 0, atol=1e-9)
    assert abs(model.intercept_ - 100) < 0.5


def test_nearly_constant_float32_column(layout):
    rng = np.random.default_rng(0)
    tall = rng.standard_normal((1_000_000, 4), np.float32)
    tall[:, 3] = 1000 + 1e-3 * tall[:, 3]
    targets = tall @ np.array([1, -2, 3, 500.0]) + rng.standard_t(3, len(tall))
    model = FastHuberRegressor().fit(layout(tall), targets)
    exact = fitted(tall - np.array([0, 0, 0, 1000.0]), targets)
    assert_allclose(model.coef_, exact.coef_, rtol=1e-3)


@pytest.mark.parametrize("kind", ["counts", "heavy"])
def test_weights_are_repeated_rows(make, layout, kind):
    counts, options = np.arange(500) % 4, {}
    if kind == "heavy":
        counts, options = np.where(np.arange(500) < 5, 1000, 1), {"delta": 1.0}
    model = make(**options).fit(layout(X), y, counts)
    repeated = fitted(np.repeat(X, counts, axis=0), np.repeat(y, counts), **options)
    same(model, X, repeated.predict(X), make.error)
    if kind == "counts":
        assert_allclose(model.scale_, repeated.scale_, rtol=make.error)


@pytest.mark.parametrize("weight", [1 / 500, 1e-90, 1e90])
def test_equal_weights_change_nothing(make, layout, weight):
    model = make().fit(layout(X), y, np.full(500, weight))
    same(model, X, fitted().predict(X), make.error)
    assert_allclose(model.scale_, fitted().scale_, rtol=make.error)


def test_rows_of_zero_weight_have_no_say(make, layout):
    wild = layout(np.r_[X, np.full((600, 3), 1e30)])
    model = make().fit(wild, np.r_[y, np.full(600, -1e30)], np.arange(1100) < 500)
    same(model, X, fitted().predict(X), make.error)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_fewer_rows_than_columns(layout, n):
    with pytest.warns(UserWarning, match=f"4 parameters and only {n} rows"):
        model = FastHuberRegressor().fit(layout(X[:n]), y[:n])
    assert_allclose(model.predict(X[:n]), y[:n], atol=1e-7)


def test_wide_sparse_memory(make, layout):
    rng = np.random.default_rng(0)
    arrays = rng.random(500), rng.integers(50_000, size=500), np.arange(0, 501, 5)
    wide = sp.csr_array(arrays, shape=(100, 50_000))
    wide = wide.tocsc() if sp.issparse(layout(X)) else wide.tocoo()
    model = make(alpha=0.1).fit(wide, y[:100])
    tracemalloc.start()
    model.fit(wide, y[:100])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6  # a dense copy takes 40 MB
    assert np.count_nonzero(model.coef_) <= 500
