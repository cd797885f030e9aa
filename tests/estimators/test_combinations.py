"""Estimator × input × weights × penalty × missing values × threads × pickle: docs/index.md's table.

Each cell is judged on the dense one-hots of its complete rows.
"""

import itertools
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fasthuber import (
    FastHuberRegressor,
    FastHuberRegressorCV,
    FastMMRegressor,
    FastQuantileRegressor,
    fit_many,
)
from tests import judge
from tests.estimators import test_quantile
from tests.estimators.test_tables import one_hots, sales

KINDS = ["dense", "fortran", "memmap", "csr", "pandas", "polars"]
KINDS += ["dask array", "dask frame"]
REFERENCES = [1, 7]  # of the one-hots
PENALTIES = [{}, {"alpha": 0.01, "l1_ratio": 1.0}, {"alpha": 0.01}]


@pytest.fixture(autouse=True)
def one_process():
    with dask.config.set(scheduler="synchronous"):
        yield


def held_as(kind, table, numbers, folder):
    if kind == "memmap":
        np.save(path := folder / f"{len(list(folder.iterdir()))}.npy", numbers)
        return np.load(path, mmap_mode="r")
    return {
        "dense": lambda: numbers,
        "fortran": lambda: np.asfortranarray(numbers),
        "csr": lambda: sp.csr_array(numbers),
        "pandas": lambda: table,
        "polars": lambda: pl.from_pandas(table),
        "dask array": lambda: da.from_array(numbers, chunks=(len(numbers) // 3, -1)),
        "dask frame": lambda: dd.from_pandas(table, 3),
    }[kind]()


def cell(kind, seed, weighted, gaps, folder, n=600):
    """The arguments of `fit`, the reference's, and which rows are complete."""
    (table, y), rng = sales(n, 6, seed), np.random.default_rng([seed, 1])
    table = table.astype({"shop": "category", "day": "category"})
    weights = rng.integers(0, 4, n) * 1.0 if weighted else None
    if gaps:
        table["price"], y[rng.random(n) < 0.02] = table.price.mask(rng.random(n) < 0.02), np.nan
    numbers = one_hots(table)
    kept = ~np.isnan(numbers[:, 0] + y)
    plain = numbers[kept], y[kept], None if weights is None else weights[kept]
    return (held_as(kind, table, numbers, folder), y, weights), plain, kept


def is_right(model, X, y, weights):
    if isinstance(model, FastQuantileRegressor) and (model.l1_ratio or not model.alpha):
        return test_quantile.excess(model, X, y, weights) <= 1.5e-6
    if isinstance(model, FastQuantileRegressor | FastMMRegressor):  # their own tests judge dense X
        other = type(model)(**model.get_params()).fit(X, y, weights)
        return np.std(X @ (other.coef_ - model.coef_)) < 3e-3
    if isinstance(model, FastHuberRegressorCV):
        model = model.best_estimator_
    scale = judge.scale(y - X @ model.coef_ - model.intercept_, weights)
    return judge.excess(model, X, y, weights) <= 1e-6 and abs(model.scale_ / scale - 1) < 1e-3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("estimator", "penalties"),
    [
        (FastHuberRegressor, [*PENALTIES, {"positive": True}]),
        (FastQuantileRegressor, PENALTIES),
        (FastMMRegressor, [{}]),
        (FastHuberRegressorCV, [{"alphas": 3, "cv": 3, "l1_ratio": ratio} for ratio in (0.0, 1.0)]),
    ],
    ids=["huber", "quantile", "mm", "cv"],
)
@pytest.mark.filterwarnings("ignore:The held-out loss was still falling")
def test_every_cell(kind, estimator, penalties, tmp_path):
    ways = (
        [(False, False), (True, True)]
        if "dask" in kind
        else itertools.product([False, True], repeat=2)
    )
    for seed, (penalty, (weighted, gaps)) in enumerate(itertools.product(penalties, ways)):
        data, plain, kept = cell(kind, seed, weighted, gaps, tmp_path)
        model = estimator(missing="drop" if gaps else "raise", **penalty)
        if "dask" in kind and estimator is FastHuberRegressorCV:
            with pytest.raises(TypeError, match=r"compute\(\)"):
                model.fit(*data)
            continue
        model = pickle.loads(pickle.dumps(model.fit(*data)))
        assert model.converged_ and model.n_dropped_ == (~kept).sum()
        fitted, X = np.asarray(model.predict(data[0]))[kept], plain[0].copy()
        assert_allclose(fitted, X @ model.coef_ + model.intercept_, atol=1e-12)
        if "positive" in penalty and model.categories_:  # levels are at or above the reference
            X[:, REFERENCES] = 0.0
        assert is_right(model, X, *plain[1:]), (penalty, weighted, gaps)


@pytest.mark.parametrize("kind", ["fortran", "csr", "pandas"])
@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastQuantileRegressor, FastMMRegressor])
def test_any_thread_count_gives_the_same_bits(kind, estimator, tmp_path):
    data = cell(kind, 0, True, True, tmp_path, 250_000)[0]
    one, three = (estimator(missing="drop", n_jobs=k).fit(*data) for k in (1, 3))
    assert_array_equal(one.coef_, three.coef_)
    assert one.coef_[0] == pytest.approx(2, abs=0.005)


@pytest.mark.parametrize("kind", ["dense", "memmap", "csr", "pandas", "polars"])
def test_streams_and_summaries(kind, tmp_path):
    data, plain, _ = cell(kind, 0, True, True, tmp_path)
    X = (
        data[0].with_columns(
            pl.col(c).cast(pl.Enum(sorted(set(data[0][c])))) for c in ("shop", "day")
        )
        if kind == "polars"
        else data[0]
    )
    model = FastHuberRegressor(missing="drop")
    for k in range(0, 600, 200):
        model.partial_fit(*(a[k : k + 200] for a in (X, *data[1:])))
    assert is_right(pickle.loads(pickle.dumps(model)), *plain)
    independent = np.delete(plain[0], REFERENCES, axis=1), *plain[1:]
    for estimator in FastHuberRegressor, FastMMRegressor, FastQuantileRegressor:
        given = (
            (X if kind in ("pandas", "polars") else X[:, np.delete(range(11), REFERENCES)]),
            *data[1:],
        )
        found, expected = (
            estimator(missing="drop", tol=1e-10)
            .fit(*rows)
            .summary(*rows[:2], sample_weight=rows[2], weight_type="frequency")
            for rows in (given, independent)
        )
        assert_allclose(
            found.bse, expected.bse, rtol=0.1 if estimator is FastQuantileRegressor else 1e-3
        )


def survey_summary(estimator, X, y, weights, **options):
    groups = np.arange(len(y)) % 100
    model = estimator(tol=1e-10, **options).fit(X, y, weights)
    return model.summary(X, y, sample_weight=weights, weight_type="probability", groups=groups)


def assert_same_tests(found, expected):
    assert_allclose(found.params, expected.params, atol=2e-3)
    covariance = expected.cov_params()
    assert_allclose(found.cov_params(), covariance, atol=0.02 * covariance.max())
    assert found.wald_test().statistic == pytest.approx(expected.wald_test().statistic, rel=0.02)
    total = found.contrast(np.ones(len(covariance)))
    assert total.bse[0] == pytest.approx(np.sqrt(covariance.sum()), rel=0.02)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastQuantileRegressor, FastMMRegressor])
@pytest.mark.parametrize("missing", ["raise", "indicator"])
def test_a_survey_and_its_joint_tests(missing, estimator, kind, compiled, tmp_path):
    rng = np.random.default_rng(0)
    numbers, weights = rng.normal(size=(2000, 2)), rng.uniform(1000, 3000, 2000)
    y = numbers @ [1.0, 2.0] + rng.standard_t(3, 2000)
    by_hand = numbers.copy()
    if missing == "indicator":
        gaps = rng.random(2000) < 0.3
        by_hand[gaps, 1] = np.average(numbers[~gaps, 1], weights=weights[~gaps])
        by_hand, numbers[gaps, 1] = np.column_stack([by_hand, gaps]), np.nan
    X = held_as(kind, pd.DataFrame(numbers, columns=["a", "b"]), numbers, tmp_path)
    if missing == "indicator" and kind in ("memmap", "csr", "dask array", "dask frame"):
        with pytest.raises((TypeError, ValueError), match="drop"):
            estimator(missing=missing).fit(X, y)
        return
    found = survey_summary(estimator, X, y, weights, missing=missing)
    assert_same_tests(found, survey_summary(estimator, by_hand, y, weights))


def test_refusals_name_a_way(tmp_path):
    (lazy, y, _), (numbers, *_), _ = cell("dask frame", 0, False, False, tmp_path)
    model = FastHuberRegressor().fit(lazy, y)
    for call in model.partial_fit, fit_many:
        with pytest.raises(TypeError, match=r"compute\(\)"):
            call(lazy, y)
    with pytest.raises(ValueError, match="categorize"):
        model.fit(lazy.astype({"day": str}), y)
    with pytest.raises(ValueError, match="encode it as numbers"):
        fit_many(lazy.compute(), y)
    with pytest.raises(ValueError, match="fit without it"):
        FastQuantileRegressor(alpha=0.1).fit(numbers, y).summary(numbers, y)


@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastQuantileRegressor])
def test_a_frame_whose_rows_come_in_a_new_order_each_time(estimator):
    table, y = sales()
    table = pd.DataFrame({"price": table.price, "y": 2 * table.price + y / 100, "s": y**2})
    lazy = dd.from_pandas(table, 4).map_partitions(lambda part: part.sample(frac=1), meta=table)
    model = estimator().fit(lazy[["price"]], lazy.y, lazy.s)
    assert model.score(lazy[["price"]], lazy.y, lazy.s) > 0.97
