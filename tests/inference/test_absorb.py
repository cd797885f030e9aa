"""Absorbed effects and clusters, against least squares on dummies."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor, FastQuantileRegressor
from tests.estimators.test_tables import sales
from tests.reference import basic

X, y = sales(3000, 130)
weeks, teams = np.arange(3000) % 47, np.arange(3000) // 50


@pytest.mark.parametrize("absorb", ["auto", [], ["shop", "day"]], ids=str)
@pytest.mark.parametrize("how", ["classic", "sandwich", "one-way", "two-way"])
def test_errors_equal_those_of_dummies(absorb, how):
    groups = {"one-way": weeks, "two-way": np.c_[weeks, teams]}.get(how)
    theirs = {"cov_type": {"classic": "nonrobust", "sandwich": "HC2"}.get(how, "cluster")}
    theirs["cov_kwds"] = None if groups is None else {"groups": groups}
    peer = smf.ols("y ~ price + shop + day + rain", X.assign(y=y)).fit(**theirs)
    model = FastHuberRegressor(delta=np.inf, tol=1e-12).fit(X, y)
    cov = "classic" if how == "classic" else "sandwich"
    table = model.summary(X, y, cov=cov, groups=groups, absorb=absorb).to_frame()
    assert len(table) == {"auto": 4, "[]": 134}.get(str(absorb), 2)
    assert_allclose(
        table.coef[["price", "rain"]], peer.params[["price", "rain[T.True]"]], rtol=1e-5
    )
    ratios = table.std_err[["price", "rain"]].to_numpy() / peer.bse[["price", "rain[T.True]"]]
    if how == "two-way" and not absorb:  # more coefficients than clusters: it is made positive
        assert (ratios > 1).all() and (table.std_err > 0).all()
    else:
        assert_allclose(ratios, 1, rtol=0.01)


def test_nested_effects_and_a_column_that_they_explain():
    size = X.shop.str[1:].astype(int)
    more = X.assign(region=pd.Categorical(size // 10), size=size * 1.0)
    model, plain = (FastHuberRegressor(tol=1e-12).fit(table, y) for table in (more, X))
    with pytest.warns(UserWarning, match="can't determine 'size', so"):
        errors = model.summary(more, y, absorb=["shop", "region"]).bse
    assert_allclose(errors, [*plain.summary(X, y).bse, np.nan], rtol=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_levels_that_two_large_and_loosely_connected_factors_explain(seed):
    rng, n = np.random.default_rng(seed), 30_000
    worker = np.sort(rng.integers(1500, size=n))
    nearby = worker // 75 * 55 + (55 * rng.random(n) ** 2).astype(int)
    firm, x = np.where(rng.random(n) < 0.99, nearby, rng.integers(1100, size=n)), rng.normal(size=n)
    factors = {"worker": worker, "firm": firm, "cohort": worker % 4, "region": firm // 275}
    table, targets = pd.DataFrame({"x": x, **factors}), x + np.sin(worker) + rng.standard_t(3, n)
    model = FastHuberRegressor(categorical_features=list(factors)).fit(table, targets)
    with pytest.warns(UserWarning, match="can't determine"):
        errors = model.summary(table, targets).bse
    assert np.isfinite(errors).tolist() == [True] + [False] * 6


def test_levels_with_no_inlier():
    pairs = pd.DataFrame(
        {"price": 0.0, "shop": np.repeat(list("abcdef"), 2), "day": "mon", "rain": False}
    )
    more, targets = pd.concat([X, pairs], ignore_index=True), np.r_[y, [50.0, -50.0] * 6]
    found, plain = (
        FastHuberRegressor().fit(*data).summary(*data) for data in ((more, targets), (X, y))
    )
    assert_allclose(found.bse, plain.bse, rtol=0.02)


def test_memory_grows_with_rows_plus_levels():
    table, targets = sales(120_000, 20_000)
    model = FastHuberRegressor(tol=1e-4).fit(table, targets)
    model.summary(table, targets, groups=table.shop)
    tracemalloc.start()
    found = model.summary(table, targets, groups=table.shop)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and 0 < found.bse[0] < 0.01


def test_a_notebook_gets_escaped_names():
    table = X.assign(day=X.day.replace("tue", "z<script>&")).rename(columns={"shop": "<i>"})
    shown = FastHuberRegressor().fit(table, y).summary(table, y)._repr_html_()
    assert "day[z&lt;script&gt;&amp;]" in shown and "<script>" not in shown and "<i>" not in shown


@pytest.mark.parametrize("groups", [np.arange(3000) % 5, np.maximum(np.arange(3000), 2000)])
def test_few_clusters_or_a_giant_one_warn(groups):
    with pytest.warns(UserWarning, match="freedom are left for 'price'"):
        FastHuberRegressor().fit(X, y).summary(X, y, groups=groups)


@pytest.mark.parametrize(
    "groups",
    [
        np.ma.array(weeks, mask=np.arange(3000) == 7),
        pd.Series(weeks, dtype="Int64").mask(X.index == 7),
        [pd.NA if k == 7 else "a" for k in range(3000)],
    ],
    ids=["masked", "nullable", "list"],
)
def test_missing_labels(groups):
    with pytest.raises(ValueError, match="groups is missing at row 7"):
        FastHuberRegressor().fit(X, y).summary(X, y, groups=groups)


def test_refusals_name_a_way():
    model = FastHuberRegressor().fit(X, y)
    with pytest.raises(ValueError, match="list it in categorical_features"):
        model.summary(X, y, absorb=["price"])
    with pytest.raises(ValueError, match=r"absorb=\[\]"):
        model.summary(X, y).fitted_interval(X)
    numbers, stars = np.round(basic()[0]), np.round(basic()[1] / 6)
    with pytest.raises(ValueError, match="no density"):
        FastQuantileRegressor().fit(numbers[:, :1], stars).summary(numbers[:, :1], stars)
