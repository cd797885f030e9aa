"""Coefficients that the data leaves open don't depend on the order of the columns."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor
from tests.reference import basic

pytestmark = pytest.mark.filterwarnings("ignore:Some rows of X have levels")
ESTIMATORS = [FastHuberRegressor, FastQuantileRegressor, FastMMRegressor]


def places(cities, n=6000):
    """Cities in countries in continents. `size` is the country's, and `span` varies by row."""
    rng = np.random.default_rng(0)
    city = rng.integers(cities, size=n)
    country = city // 5
    labels = {"city": city, "country": country, "continent": country % 4}
    table = pd.DataFrame({name: pd.Categorical(codes) for name, codes in labels.items()})
    table = table.assign(x=rng.normal(size=n), size=5 * np.sin(country))
    y = table["x"] + 2 * table["size"] + 10 * (country % 4) + np.cos(country) + np.sin(7 * city) / 2
    return table, (y + rng.normal(size=n) / 10).to_numpy(), city


def in_each_order(model, table, y, new, most=4):
    orders = [
        table.columns[::-1],
        *itertools.islice(itertools.permutations(table.columns), 0, None, 7),
    ]
    found = [model.fit(table[list(order)], y).predict(new[list(order)]) for order in orders[:most]]
    for other in found[1:]:
        assert_allclose(other, found[0], atol=0.02)
    return found[0]


@pytest.mark.parametrize("cities", [80, 600])
@pytest.mark.parametrize("intercept", [True, False])
def test_an_unseen_level_gets_the_effect_of_its_parent(cities, intercept, compiled):
    table, y, city = places(cities)
    seen = (city % 5 > 0) & (city < 0.8 * cities)
    model = FastHuberRegressor(fit_intercept=intercept)
    errors = in_each_order(model, table[seen], y[seen], table) - y
    assert np.std(errors[seen]) < 0.11
    assert np.sqrt(np.mean(errors[~seen & (city < 0.8 * cities)] ** 2)) < 0.6  # a new city
    assert np.sqrt(np.mean(errors[city >= 0.8 * cities] ** 2)) < 1.5  # a new country too


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_number_takes_all_that_it_explains_of_a_factor(estimator):
    """Its coefficient is that of least squares on the levels' effects, weighted by their rows."""
    table, y, city = places(80)
    y = y - 10 * (city // 5 % 4)
    for order in ["x", "size", "country"], ["country", "size", "x"]:
        model = estimator().fit(table[order], y)
        coef = dict(zip(model.coef_names_, model.coef_, strict=True))
        effects = model.predict(table[order]) - coef["x"] * table["x"]
        assert coef["size"] == pytest.approx(np.polyfit(table["size"], effects, 1)[0], abs=1e-6)
        assert coef["size"] == pytest.approx(2, abs=0.15)


def test_a_difference_of_numbers_that_is_constant_within_many_levels():
    rng, person = np.random.default_rng(0), np.arange(4000) // 8
    born, year = rng.integers(1940, 2000, 500)[person], 2010 + np.arange(4000) % 8
    table = pd.DataFrame({"person": pd.Categorical(person), "year": year, "age": year - born})
    y = 0.3 * table["age"] - 0.1 * year + rng.normal(size=500)[person] + rng.normal(size=4000) / 10
    assert_allclose(FastHuberRegressor().fit(table, y).coef_[-2:], [-0.1, 0.3], atol=0.02)


def test_two_names_for_one_factor_share_its_effects():
    code = np.arange(600) % 6
    table = pd.DataFrame({"a": pd.Categorical(code), "b": pd.Categorical(code + 10)})
    model = FastHuberRegressor().fit(table, code + np.random.default_rng(0).normal(size=600))
    assert_allclose(model.coef_[:6], model.coef_[6:], atol=1e-6)


def test_a_row_that_is_alone_in_two_factors():
    table, y, _ = places(80, 1000)
    y = np.array(y)
    table = table[["x", "continent", "country"]].astype({"continent": int, "country": int})
    table.loc[0, ["continent", "country"]], y[0] = 99, 500
    table = table.astype({"continent": "category", "country": "category"})
    new = table[:1].assign(country=pd.Categorical([100]))
    assert in_each_order(FastHuberRegressor(), table, y, new) == pytest.approx(500, abs=0.01)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("n", [500, 60_000])
def test_collinear_numbers_share_by_their_spreads(estimator, n):
    X, y = basic()
    X, y = np.resize(X, (n, 3)), np.resize(y, n)
    plain = estimator().fit(X, y).coef_
    model = estimator().fit(np.c_[X, 1000 * X[:, 0] + 7], y)
    assert_allclose(
        model.coef_ * [1, 1, 1, 1000], np.r_[plain[0] / 2, plain[1:], plain[0] / 2], atol=0.02
    )


def test_nearly_collinear_columns_are_not_moved():
    year = np.random.default_rng(0).uniform(2000, 2020, 2000)
    y = np.sin(year / 3) + np.random.default_rng(1).normal(size=2000) / 10
    powers, nice = (np.vander(values, 5)[:, :-1] for values in (year, year - 2010))
    twice = np.c_[powers, powers[:, -1]]
    assert (
        np.std(
            FastHuberRegressor().fit(twice, y).predict(twice)
            - FastHuberRegressor().fit(nice, y).predict(nice)
        )
        < 2e-3
    )


def test_gaps_that_come_together_share_their_effect_evenly():
    (X, y), gap = basic(), np.arange(500) % 3 == 0
    table = pd.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "c": np.array(list("pq"))[np.arange(500) % 2]}
    )
    table = table.mask(pd.Series(gap), axis=0)
    new = pd.DataFrame({"a": [np.nan, 0, 0], "b": [0, np.nan, 0], "c": ["p", "p", None]})
    y = np.where(gap, -30, 0) + X[:, 2] / 10
    assert_allclose(
        in_each_order(FastHuberRegressor(missing="indicator"), table, y, new), -10, atol=0.05
    )
