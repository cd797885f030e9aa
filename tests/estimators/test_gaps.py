"""`missing="indicator"`, against the same table filled in by hand."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fasthuber import (
    FastHuberRegressor,
    FastHuberRegressorCV,
    FastMMRegressor,
    FastQuantileRegressor,
    huber_path,
)
from tests.estimators.test_tables import FRAMES, sales

FULL, y = sales()
ROWS, WEIGHTS = np.arange(900), np.arange(900) % 3 + 1
X = FULL.assign(
    price=FULL.price.mask(ROWS % 7 == 0), day=FULL.day.mask(ROWS % 11 == 0), age=np.sin(ROWS)
)
BY_HAND = X.assign(
    price=X.price.fillna(np.average(X.price.dropna(), weights=WEIGHTS[X.price.notna()])),
    day=X.day.fillna("zzz"),
)
BY_HAND.insert(1, "gap", X.price.isna())


@pytest.mark.parametrize("frame", ["category", "object", "polars", "arrow"])
@pytest.mark.parametrize("kind", [FastHuberRegressor, FastMMRegressor, FastQuantileRegressor])
def test_the_fit_is_that_of_means_and_indicators(kind, frame):
    table = FRAMES[frame](X)
    model = pickle.loads(pickle.dumps(kind(missing="indicator").fit(table, y, WEIGHTS)))
    expected = kind().fit(BY_HAND, y, WEIGHTS)
    assert model.n_dropped_ == 0 and model.coef_names_[[1, -3]].tolist() == [
        "price[missing]",
        "day[missing]",
    ]
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_allclose(model.predict(table), expected.predict(BY_HAND), atol=1e-6)
    found, right = (
        model.summary(table, y, sample_weight=WEIGHTS, weight_type="frequency"),
        expected.summary(BY_HAND, y, sample_weight=WEIGHTS, weight_type="frequency"),
    )
    assert_allclose(found.fitted_interval(table), right.fitted_interval(BY_HAND), atol=1e-5)


def test_paths_cross_validation_and_arrays():
    path = huber_path(X, y, sample_weight=WEIGHTS, alphas=[0.01], missing="indicator")
    assert path.coef_names[1] == "price[missing]"
    assert_allclose(
        path.coefs, huber_path(BY_HAND, y, sample_weight=WEIGHTS, alphas=[0.01]).coefs, atol=1e-8
    )
    for scoring in None, "r2":
        model = FastHuberRegressorCV(alphas=[0.01], scoring=scoring, missing="indicator").fit(
            X, y, WEIGHTS
        )
        assert_allclose(model.predict(X), model.best_estimator_.predict(X))
        assert_allclose(model.coef_, path.coefs[0], atol=5e-3)
    model = FastHuberRegressor(missing="indicator").fit(
        X[["age", "price"]].to_numpy(), np.where(ROWS == 3, np.nan, y)
    )
    assert model.coef_names_.tolist() == ["x0", "x1", "x1[missing]"] and model.n_dropped_ == 1


def test_a_gap_that_the_fit_did_not_see_gets_the_mean():
    model = FastHuberRegressor(missing="indicator").fit(X, y)
    with pytest.warns(
        UserWarning, match="900 in column 'shop', such as a gap; 900 in column 'age'"
    ):
        unseen = model.predict(X.assign(age=np.nan, shop=None))
    assert_allclose(unseen.mean(), model.predict(X).mean())


def test_refusals_name_a_way():
    model, numbers = FastHuberRegressor(missing="indicator"), X[["age", "price"]].to_numpy()
    for call, data in (
        (model.fit, sp.csr_array(numbers)),
        (model.fit, da.asarray(numbers)),
        (model.partial_fit, X),
    ):
        with pytest.raises(ValueError, match='use missing="drop"'):
            call(data, y)
    with pytest.raises(ValueError, match=r'missing="drop".*missing="indicator"'):
        FastHuberRegressor().fit(X, y)


def test_a_small_ridge_splits_a_shared_gap_evenly():
    rng = np.random.default_rng(0)
    pair, has_none = rng.normal(size=(500, 2)), np.arange(500) < 100
    targets = np.where(has_none, 8.0, pair.sum(axis=1)) + rng.normal(size=500)
    pair[has_none] = np.nan
    model = FastHuberRegressor(missing="indicator", alpha=1e-6).fit(pair, targets)
    assert_allclose(model.coef_[[1, 3]], 4, atol=0.2)


@pytest.mark.parametrize("numeric_columns", [2, 12])
@pytest.mark.parametrize("text", ["string[pyarrow]", "string[python]", object])
def test_dropping_takes_the_rows_with_a_gap_and_no_others(text, numeric_columns):
    numbers = np.random.default_rng(0).normal(size=(900, numeric_columns))
    table = pd.DataFrame(numbers).add_prefix("x").assign(day=FULL.day.astype(object).astype(text))
    table.loc[3, "x1"], table.loc[5, "day"] = np.nan, None
    model = FastHuberRegressor(missing="drop").fit(table, y)
    expected = FastHuberRegressor().fit(table.drop([3, 5]), np.delete(y, [3, 5]))
    assert model.n_dropped_ == 2
    assert_allclose(model.coef_, expected.coef_, rtol=1e-10)
    # Infinities of both signs add up to NaN, and yet their row has no gap.
    table.loc[7, ["x0", "x1"]] = np.inf, -np.inf
    with pytest.raises(ValueError, match="infinity at row 7"):
        FastHuberRegressor(missing="drop").fit(table, y)


def test_a_path_shares_the_effect_of_gaps_that_come_together_as_a_fit_does():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=300), "g": rng.choice(list("pqr"), 300)})
    targets = table.a.to_numpy() + 5 * (np.arange(300) < 40) + rng.normal(size=300)
    table.loc[:39] = None
    path = huber_path(table, targets, alphas=[0], missing="indicator")
    model = FastHuberRegressor(missing="indicator").fit(table, targets)
    assert_allclose(path.coefs[0], model.coef_, atol=1e-6)
