"""Wide sparse data: empty columns, the primal-dual method, and fits with too many columns."""

import subprocess
import sys
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVR

from fasthuber import (
    FastHuberRegressor,
    FastHuberRegressorCV,
    FastMMRegressor,
    FastQuantileRegressor,
    compat,
    huber_path,
)
from tests import judge
from tests.estimators.test_optimum import words


def text(n, d, seed=0):
    """Counts of words, with no empty column. Without the first word, none is redundant."""
    X, y = words(n, d, seed)
    return X[:, np.flatnonzero(X[:, :-2].sum(axis=0))[1:]], y - X[:, -2:] @ [0.1, 1e-4]


def scattered(X, width):
    """The same columns in their order among empty ones, and their places."""
    places = np.sort(np.random.default_rng(0).choice(width, X.shape[1], replace=False))
    return sp.csr_array((X.data, places[X.indices], X.indptr), (X.shape[0], width)), places


def crosses(n, seed=0):
    """One-hots of four fields and of their pairs, which are collinear in many ways."""
    rng = np.random.default_rng(seed)
    fields = [(size * rng.random(n) ** 2).astype(int) for size in (3, 12, 30, 60)]
    fields += [100 * a + b for k, a in enumerate(fields) for b in fields[:k]]
    codes = [np.unique(field, return_inverse=True)[1] for field in fields]
    X = sp.hstack([sp.eye_array(c.max() + 1, format="csr")[c] for c in codes], format="csr")
    return X, X @ rng.normal(size=X.shape[1]) + rng.standard_t(3, n)


def on_disk(X, folder):
    for name in "data", "indices", "indptr":
        np.save(folder / name, getattr(X, name))
    arrays = [np.load(folder / f"{k}.npy", mmap_mode="r") for k in ("data", "indices", "indptr")]
    return sp.csr_array(tuple(arrays), X.shape)


X, y = text(1500, 60)
WIDE, PLACES = scattered(X, 1 << 21)


@pytest.mark.bounds
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        FastHuberRegressor(),
        FastHuberRegressor(alpha=0.01, l1_ratio=1.0),
        FastQuantileRegressor(alpha=0.01),
        FastMMRegressor(),
        FastHuberRegressorCV(alphas=[1.0, 0.01], cv=2, scoring="r2"),
        compat.HuberRegressor(),
    ],
    ids=repr,
)
def test_empty_columns_cost_only_their_zeros(model, mapped, tmp_path):
    wide = on_disk(WIDE, tmp_path) if mapped else WIDE
    expected, model = clone(model).fit(X, y), clone(model).fit(wide, y)
    assert_allclose(model.coef_[PLACES], expected.coef_, atol=1e-6)
    assert np.count_nonzero(model.coef_) == np.count_nonzero(expected.coef_)
    tracemalloc.start()
    clone(model).fit(wide, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 * wide.shape[1] + 15e6


def test_empty_columns_in_a_path_a_warm_start_and_on_dask():
    path, expected = huber_path(WIDE, y, alphas=3), huber_path(X, y, alphas=3)
    assert path.coefs.shape == (3, 1 << 21)
    assert_allclose(path.coefs[:, PLACES], expected.coefs, atol=1e-9)
    model = FastHuberRegressor(warm_start=True).fit(WIDE, y)
    assert model.fit(WIDE, y).n_iter_ <= 1
    with dask.config.set(scheduler="sync"):
        lazy = da.from_array(sp.csr_matrix(WIDE), chunks=(500, -1), asarray=False)
        assert_allclose(FastHuberRegressor().fit(lazy, y).coef_, model.coef_, atol=5e-3)


def test_a_stream_whose_columns_come_late():
    order = np.argsort(X[:, 30:].sum(axis=1) > 0, kind="stable")
    model = FastHuberRegressor(alpha=1e-3)
    for k, rows in enumerate(np.split(order, [100, 400, 900])):
        chunk = scattered(X, 200)[0][rows]
        model.partial_fit(chunk.toarray() if k == 3 else chunk, y[rows])
    whole = FastHuberRegressor(alpha=1e-3).fit(scattered(X, 200)[0], y)
    assert_allclose(model.coef_, whole.coef_, atol=5e-3)


@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastMMRegressor])
@pytest.mark.parametrize("width", [300, 1 << 21])
@pytest.mark.filterwarnings("ignore:Few rows")
def test_empty_columns_in_a_summary(estimator, width):
    """They are listed, with NaN, only where all columns can be."""
    wide, places = scattered(X, width)
    found, expected = (estimator().fit(A, y).summary(A, y) for A in (wide, X))
    shown = np.isfinite(found.params)
    assert len(shown) == 1 + (width if width == 300 else len(places))
    assert np.array(found.names)[shown].tolist() == ["intercept", *(f"x{j}" for j in places)]
    assert_allclose(found.bse[shown], expected.bse, rtol=1e-6)
    assert_allclose(found.fitted_interval(wide[:9]), expected.fitted_interval(X[:9]), rtol=1e-6)


def test_messages_name_the_callers_column():
    wide = WIDE.copy()
    wide.data[0] = np.nan
    with pytest.raises(ValueError, match=f"row 0, column {wide.indices[0]}"):
        FastHuberRegressor().fit(wide, y)


def test_a_matrix_that_stores_nothing():
    model = FastHuberRegressor().fit(sp.csr_array((1500, 4000)), y)
    assert not model.coef_.any() and abs(model.intercept_ - np.median(y)) < 0.2


@pytest.mark.skipif(sys.platform != "linux", reason="It needs a limit on the address space")
def test_a_width_beyond_the_memory_of_the_process_is_refused():
    code = """
import resource, scipy.sparse as sp, fasthuber
resource.setrlimit(resource.RLIMIT_AS, (4 << 30,) * 2)
fasthuber.FastHuberRegressor(alpha=1).fit(sp.csr_array((2, 500_000_000)), [1, 2])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ValueError: 500,000,000 columns of X need 4.5 GB" in done.stderr


@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastQuantileRegressor, FastMMRegressor])
def test_an_exact_fit_of_many_columns_is_refused(estimator):
    wide, targets = text(300, 3000)
    with pytest.raises(ValueError, match=r"only 300 rows.*FastHuberRegressorCV.*alpha=0\.03\d* is"):
        estimator().fit(wide, targets)


def test_the_warning_of_overfitting_comes_before_the_solve():
    """As an error, it would otherwise come after that of `max_iter`."""
    with pytest.raises(UserWarning, match="only 600 rows, so it overfits"):
        FastHuberRegressor(max_iter=1).fit(*text(600, 300))


def test_columns_of_rows_without_weight_are_not_counted():
    extra = sp.block_diag([X, np.ones((1, 2000))], format="csr")
    model = FastHuberRegressor().fit(extra, np.append(y, 0), np.arange(1501) < 1500)
    assert_allclose(model.predict(extra)[:-1], FastHuberRegressor().fit(X, y).predict(X), atol=0.01)


def variant(seed):
    """Crosses, with any of weights, raw numbers, gross targets, sorted rows and no intercept."""
    (X, y), rng = crosses(600, seed), np.random.default_rng(seed)
    if seed & 1:
        raw = rng.lognormal(size=(600, 2)) + np.array([0, 20])
        X, y = sp.hstack([X, raw * 10 ** rng.uniform(-2, 6, 2)], format="csr"), y + raw @ [1, -2]
    if seed & 2:
        y[::50] = 1e6
    order = np.argsort(y) if seed & 4 else slice(None)
    weights = rng.integers(0, 4, 600) * 1.0 if seed % 3 else np.ones(600)
    options = {"alpha": 10 ** rng.uniform(-3, -1), "fit_intercept": seed % 5 > 0}
    return X[order], y[order], weights, options


@pytest.mark.bounds
@pytest.mark.parametrize("compiled", ["numba"], indirect=True)
@pytest.mark.parametrize("seed", range(8))
def test_a_ridge_on_crosses_ends_within_its_bound(seed, compiled):
    X, y, weights, options = variant(seed)
    model = FastHuberRegressor(**options).fit(X, y, weights)
    assert model.solver_ == "sdca" and model.n_iter_ < 150
    assert judge.excess(model, X, y, weights) <= model.excess_ <= 1e-6
    assert_allclose(model.scale_, judge.scale(y - model.predict(X), weights), rtol=1e-3)


def pinball(X, y, weights, coef, intercept, quantile, alpha=0.0):
    r = y - X @ coef - intercept
    return np.average(r * (quantile - (r < 0)), weights=weights) + alpha / 2 * coef @ coef


@pytest.mark.bounds
@pytest.mark.parametrize("seed", [2, 4, 6, 8, 12])
def test_a_median_with_a_ridge_equals_libsvm(seed):
    X, y, weights, options = variant(seed)
    model = FastQuantileRegressor(**options).fit(X, y, weights)
    kept, alpha = weights > 0, options["alpha"]
    peer = SVR(kernel="linear", epsilon=0, C=0.5 / alpha / weights.sum(), tol=1e-8)
    peer.fit(X[kept].toarray(), y[kept], weights[kept])
    ours = pinball(X, y, weights, model.coef_, model.intercept_, 0.5, alpha)
    theirs = pinball(X, y, weights, peer.coef_[0], peer.intercept_[0], 0.5, alpha)
    assert model.solver_ == "sdca" and abs(ours - theirs) < 3e-6


@pytest.mark.parametrize("quantile", [0.05, 0.8])
@pytest.mark.parametrize("seed", range(6))
def test_the_two_exact_methods_for_a_quantile_agree(seed, quantile):
    """Dense rows go to the interior-point method."""
    X, y, weights, options = variant(seed)
    models = [
        FastQuantileRegressor(quantile=quantile, **options).fit(A, y, weights)
        for A in (X, X.toarray())
    ]
    values = [
        pinball(X, y, weights, m.coef_, m.intercept_, quantile, options["alpha"]) for m in models
    ]
    assert abs(values[0] - values[1]) < 1e-5


def test_a_ridge_on_a_table_of_many_levels():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": rng.integers(900, size=3000), "metres": 1e5 * y[:1500].repeat(2)})
    table = table.astype({"id": "category"})
    targets = rng.standard_t(3, 3000) + 1e-5 * table["metres"]
    model = FastQuantileRegressor(quantile=0.7, alpha=1e-3)
    assert model.fit(table, targets).solver_ == "sdca"
    dummies = sp.csr_array(pd.get_dummies(table).to_numpy(float))
    assert_allclose(
        model.predict(table), clone(model).fit(dummies, targets).predict(dummies), atol=0.03
    )


@pytest.mark.filterwarnings("ignore:.*overfits")
@pytest.mark.parametrize("quantile", [0.5, 0.95])
@pytest.mark.parametrize("kind", ["plain", "tied", "duplicate columns", "weights"])
def test_an_unpenalised_quantile_of_text_equals_the_linear_programme(kind, quantile):
    X, y = text(500, 250)
    y = np.round(y) if kind == "tied" else y
    X = sp.hstack([X, X[:, :20]], format="csr") if kind == "duplicate columns" else X
    weights = np.arange(500) % 5 * 1.0 if kind == "weights" else np.ones(500)
    model = FastQuantileRegressor(quantile=quantile).fit(X, y, weights)
    A, bounds = sp.hstack([X, np.ones((500, 1))]).T, np.outer(weights, [quantile - 1, quantile])
    least = -linprog(-y, A_eq=A, b_eq=np.zeros(A.shape[0]), bounds=bounds).fun / weights.sum()
    assert model.n_iter_ < 30
    assert -1e-9 < pinball(X, y, weights, model.coef_, model.intercept_, quantile) - least < 3e-6


def test_medians_of_many_small_groups_are_exact():
    cells = np.random.default_rng(0).integers(5, size=(150, 7))
    one_hots = sp.eye_array(150, format="csr")[np.arange(150).repeat(7)]
    model = FastQuantileRegressor(fit_intercept=False).fit(one_hots, cells.ravel())
    assert_array_equal(model.coef_, np.median(cells, axis=1))


def test_a_stalled_quantile_is_not_told_to_give_delta():
    raw = np.random.default_rng(0).normal(size=(300, 3))
    raw[::30] = 1e30
    with pytest.warns((ConvergenceWarning, UserWarning)) as caught:
        FastQuantileRegressor().fit(raw, y[:300])
    messages = [str(warning.message) for warning in caught if "progress" in str(warning.message)]
    assert messages and not any("delta" in message for message in messages)


def test_columns_in_large_units_do_not_stretch_a_ridge_grid():
    one_hots, targets = crosses(800)
    metres = 1e6 * np.random.default_rng(0).random((800, 2))
    tops = [
        huber_path(A, targets, alphas=1).alphas[0]
        for A in (one_hots, sp.hstack([one_hots, metres], format="csr"))
    ]
    assert tops[0] < tops[1] < 30 * tops[0]


@pytest.mark.parametrize("compiled", ["numba"], indirect=True)
def test_cross_validation_stops_soon_after_the_best_ridge(compiled):
    one_hots, targets = crosses(1500)
    model = FastHuberRegressorCV(cv=3).fit(one_hots, targets)
    assert model.loss_path_.shape == (len(model.alphas_), 3) and len(model.alphas_) < 20
    assert model.alpha_ / 20 < model.alphas_[-1] < model.alpha_ < model.alphas_[0]
    every = FastHuberRegressorCV(cv=3, alphas=np.geomspace(1e-5, 10, 25)).fit(one_hots, targets)
    assert model.loss_path_.mean(axis=1).min() < 1.02 * every.loss_path_.mean(axis=1).min()


def test_folds_go_on_if_the_scorer_prefers_fainter_ridges():
    model = FastHuberRegressorCV(alphas=10, cv=2, scoring=lambda model, X, y: -model.alpha)
    one_hots, targets = crosses(500)
    with pytest.warns(UserWarning, match="still falling"):
        model.fit(one_hots, targets)
    assert_array_equal([len(model.alphas_), model.alpha_], [10, model.alphas_[-1]])
