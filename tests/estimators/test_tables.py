"""Raw tables: categories and missing values, against fits to their one-hots."""

import datetime
import decimal
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import xarray
from numpy.testing import assert_allclose, assert_array_equal

from fasthuber import FastHuberRegressor, FastHuberRegressorCV, huber_path
from tests import judge


def sales(n=900, shops=12, seed=0):
    """A number on either side of two crossed factors."""
    rng = np.random.default_rng(seed)
    shop, day, price = rng.integers(shops, size=n), rng.integers(3, size=n), rng.normal(size=n)
    table = pd.DataFrame({"price": price, "shop": [f"s{k:05}" for k in shop]})
    table["day"], table["rain"] = np.array(["mon", "tue", "wed"])[day], rng.random(n) < 0.3
    return table, 2 * price + np.sin(shop) + day + table.rain.to_numpy() + 0.3 * rng.standard_t(
        3, n
    )


def one_hots(table):
    """In the order of `coef_`."""
    return np.hstack([pd.get_dummies(table[[name]]).to_numpy(float) for name in table])


X, y = sales()
TEXT = ["shop", "day"]
FRAMES = {
    "category": lambda X: X.astype(dict.fromkeys(TEXT, "category")),
    "object": lambda X: X.astype(dict.fromkeys(TEXT, object)),
    "arrow in pandas": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "polars categorical": lambda X: pl.from_pandas(X).cast(dict.fromkeys(TEXT, pl.Categorical)),
    "polars enum": lambda X: pl.from_pandas(X).cast({"day": pl.Enum(["mon", "tue", "wed"])}),
    "arrow": lambda X: pa.Table.from_pandas(X),
    "arrow dictionary": lambda X: pa.Table.from_pandas(FRAMES["category"](X)),
    "sparse numbers": lambda X: X.astype({"rain": pd.SparseDtype(bool, False)}),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_every_frame(kind):
    model = FastHuberRegressor().fit(FRAMES[kind](X), y)
    shops = [f"shop[s{k:05}]" for k in range(12)]
    assert model.coef_names_.tolist() == [
        "price",
        *shops,
        "day[mon]",
        "day[tue]",
        "day[wed]",
        "rain",
    ]
    assert model.categories_["day"].tolist() == ["mon", "tue", "wed"] and model.n_features_in_ == 4
    assert model.coef_[1] == model.coef_[13] == 0
    assert judge.excess(model, one_hots(X), y) <= 1e-6
    assert_allclose(
        model.predict(FRAMES[kind](X[:5])), one_hots(X)[:5] @ model.coef_ + model.intercept_
    )


@pytest.mark.bounds
@pytest.mark.parametrize("shops", [12, 300])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fit_intercept": False},
        {"alpha": 1e-3},
        {"alpha": 1e-3, "l1_ratio": 1.0},
        {"alpha": 1e-3, "positive": True},
        {"alpha": 1e-3, "solver": "sdca"},
        {"alpha": 1e-3, "solver": "saga"},
        {"alpha": 1e-3, "solver": "sgd", "tol": 1e-2},
    ],
    ids=str,
)
def test_the_fit_is_that_of_the_one_hots(shops, options):
    table, targets = sales(15 * shops + 500, shops)
    weights = np.arange(len(targets)) % 3 + 1.0
    model = FastHuberRegressor(**options).fit(table, targets, weights)
    assert judge.excess(model, one_hots(table), targets, weights) <= model.tol


@pytest.mark.parametrize("structure", ["crossed", "nested", "disconnected", "chain"])
def test_large_factors_without_a_penalty(structure):
    rng, n = np.random.default_rng(0), 30_000
    worker, other = np.arange(n) % 3000, rng.integers(750, size=n)
    firm = {
        "crossed": other,
        "nested": worker // 4,
        "disconnected": other % 375 + 375 * (worker % 2),
        "chain": (worker // 4 + other % 2) % 750,
    }[structure]
    table = pd.DataFrame({"x": rng.normal(size=n), "worker": worker, "firm": firm})
    targets = 2 * table.x + np.sin(worker) + firm / 100 + rng.standard_t(3, n)
    model = FastHuberRegressor(categorical_features=["worker", 2], tol=1e-10).fit(table, targets)
    psi = np.clip(targets - model.predict(table), -model.delta_, model.delta_)
    assert max(np.abs(np.bincount(codes, psi)).max() for codes in (worker, firm)) < 3e-3
    assert abs(psi @ table.x) < 1e-2 and model.coef_[0] == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("part", [1e-6, 1e-9, 1e-12])
def test_a_number_that_a_factor_all_but_explains(part):
    rng, n = np.random.default_rng(0), 20_000
    shop, signal = rng.integers(300, size=n), rng.normal(size=n)
    table = pd.DataFrame({"size": np.sin(shop) + part * signal, "shop": pd.Categorical(shop)})
    model = FastHuberRegressor().fit(table, signal + np.cos(shop) + 0.3 * rng.normal(size=n))
    assert model.converged_ and model.coef_[0] * part == pytest.approx(1, abs=0.01)


def test_a_million_levels():
    rng, level = np.random.default_rng(0), np.arange(3_000_000) % 1_000_000
    table = pd.DataFrame({"x": rng.normal(size=len(level)), "level": pd.Categorical(level)})
    targets = 2 * table.x + np.sin(level) + rng.normal(size=len(level))
    model = FastHuberRegressor(delta=2.0, tol=1e-3).fit(table, targets)
    assert len(model.coef_) == 1_000_001 and model.coef_[0] == pytest.approx(2, abs=0.005)


@pytest.mark.bounds
def test_rows_alone_in_a_level_fit_exactly_and_leave_the_scale():
    lone = pd.DataFrame(
        {"price": 1.0, "shop": [f"z{k}" for k in range(1200)], "day": "mon", "rain": True}
    )
    chain = pd.DataFrame({"price": 1.0, "shop": "y", "day": ["sun", "mon"], "rain": False})
    more, extra = pd.concat([X, lone, chain], ignore_index=True), np.arange(1202.0)
    model, plain = (
        FastHuberRegressor(tol=1e-12).fit(*data) for data in ((more, np.r_[y, extra]), (X, y))
    )
    assert_allclose(model.scale_, plain.scale_, rtol=1e-5)
    assert_allclose(model.predict(more), np.r_[plain.predict(X), extra], atol=1e-4)


def test_levels_of_no_weight_have_no_coefficient():
    weights = (X.day != "mon") * 1.0
    model = FastHuberRegressor().fit(X, y, weights)
    assert model.categories_["day"].tolist() == ["tue", "wed"] and model.coef_[13] == 0
    assert judge.excess(model, one_hots(X[weights > 0]), y[weights > 0]) <= 1e-6


def test_an_unseen_level_gets_the_mean_effect():
    weights = np.arange(900) % 4
    model = FastHuberRegressor().fit(X, y, weights)
    with pytest.warns(UserWarning, match="900 in column 'day', such as 'sun'") as caught:
        unseen = model.predict(X.assign(day="sun"))
    assert len(caught) == 1
    assert_allclose(weights @ unseen, weights @ model.predict(X))


def test_paths_and_cross_validation():
    table = X.assign(shop=X.shop.mask(X.index < 3, "rare"))  # one fold never trains on it
    path = huber_path(table, y, alphas=[0.1, 0.01], l1_ratio=0.5)
    expected = huber_path(one_hots(table), y, alphas=path.alphas, l1_ratio=0.5)
    assert_allclose(path.coefs, expected.coefs, atol=2e-3)
    assert path.coef_names[1] == "shop[rare]"
    for scoring in None, "neg_median_absolute_error":
        model = FastHuberRegressorCV(alphas=[1.0, 1e-3], scoring=scoring).fit(table, y)
        assert model.alpha_ == 1e-3 and model.coef_names_.tolist() == path.coef_names.tolist()
        assert_array_equal(model.predict(table), model.best_estimator_.predict(table))


@pytest.mark.parametrize("kind", ["category", "object", "polars", "arrow"])
def test_missing_values(kind):
    gaps = X.assign(price=X.price.mask(X.index == 3), day=X.day.mask(X.index == 8))
    targets, kept = np.where(X.index == 20, np.nan, y), ~X.index.isin([3, 8, 20])
    gaps, groups = FRAMES[kind](gaps), np.where(kept, X.index % 30, np.nan)
    with pytest.raises(ValueError, match=r"row 8, column 'day'.*missing=\"drop\""):
        FastHuberRegressor().fit(gaps, y)
    model, plain = FastHuberRegressor(missing="drop").fit(gaps, targets), FastHuberRegressor()
    assert_array_equal(model.coef_, plain.fit(X[kept], y[kept]).coef_)
    assert model.n_dropped_ == 3 and np.flatnonzero(np.isnan(model.predict(gaps))).tolist() == [
        3,
        8,
    ]
    assert_array_equal(np.isnan(model.standardized_residuals(gaps, targets)), ~kept)
    assert model.score(gaps, targets) == pytest.approx(plain.score(X[kept], y[kept]))
    expected = plain.summary(X[kept], y[kept], groups=groups[kept]).bse
    assert_allclose(model.summary(gaps, targets, groups=groups).bse, expected)
    with pytest.raises(ValueError, match="infinity at row 30, column 'price'"):
        model.fit(X.assign(price=X.price.mask(X.index == 30, np.inf)), targets)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (X.price.astype(str).mask(X.index == 5, "n/a"), r"'odd'.*'n/a'.*categorical_features"),
        ([f"{k:,}" for k in range(1000, 1900)], r"'odd'.*read as numbers"),
        (pd.date_range("2020-01-01", periods=900), r"'odd'.*days since"),
        ([datetime.date(2020, 1, 1)] * 900, r"'odd'.*days since"),
        (pd.to_timedelta(range(900), "s"), r"'odd'.*divide a duration"),
    ],
)
def test_ambiguous_columns(column, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FastHuberRegressor().fit(X.assign(odd=column), y)


def test_two_labels_never_share_a_name():
    table = pd.DataFrame({"a": [1, "1", "x]", "<b>"] * 225, "a['1']": X.price})
    names = FastHuberRegressor(categorical_features=["a"]).fit(table, y).coef_names_
    assert len(set(names)) == 5 and all(type(name) is str for name in names)


@pytest.mark.parametrize("kind", ["category", "object", "polars", "arrow"])
def test_a_stream_takes_levels_as_they_come(kind):
    model = FastHuberRegressor()
    for rows in np.split(np.argsort(X.shop.to_numpy(), kind="stable")[::-1], 9):
        model.partial_fit(FRAMES[kind](X.iloc[rows].reset_index(drop=True)), y[rows])
    assert_allclose(model.coef_, FastHuberRegressor().fit(X, y).coef_, atol=1e-3)


def test_arrow_decimals_are_numbers_and_dictionaries_are_not():
    money = pa.array([decimal.Decimal(f"{value:.6f}") for value in X.price])
    table = pa.table(
        {"price": money, "code": pa.array(np.arange(900) % 3 * 50).dictionary_encode()}
    )
    for frame in table, table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype):
        model = FastHuberRegressor().fit(frame, y)
        assert model.coef_names_.tolist() == ["price", "code[0]", "code[50]", "code[100]"]
        assert model.coef_[0] == pytest.approx(2, abs=0.1)


def test_sparse_columns_of_any_dtypes_stay_sparse():
    table, targets = sales(20_000, 1000)
    table = pd.get_dummies(table, columns=["shop"], sparse=True)
    table["count"] = pd.arrays.SparseArray((np.arange(20_000) % 50 == 0) * 3, fill_value=0)
    model = FastHuberRegressor(alpha=1e-3).fit(table, targets)
    tracemalloc.start()
    model.fit(table, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and model.coef_[0] == pytest.approx(2, abs=0.05)  # dense, it takes 160 MB


def test_other_containers():
    numbers = one_hots(X)[:, [0, -1]]
    model = FastHuberRegressor().fit(xarray.DataArray(numbers), xarray.DataArray(y))
    assert_array_equal(model.coef_, FastHuberRegressor().fit(numbers, y).coef_)
    assert not hasattr(model, "n_rounds_")
    with pytest.raises(TypeError, match=r"collect\(\)"):
        model.predict(pl.LazyFrame(numbers))
    with pytest.raises(ValueError, match="give it as a frame"):
        FastHuberRegressor(categorical_features=[1]).fit(sp.csr_array(numbers), y)


def test_messages_name_the_column_at_fault():
    with pytest.raises(ValueError, match="column 'id' has the most levels, 900"):
        FastHuberRegressor().fit(X.assign(id=[f"n{k}" for k in range(900)]), y)
    model, gaps = FastHuberRegressor(missing="drop"), X.assign(age=X.price[:300] ** 2)
    assert "column 'age' is missing in 600 of 900" in str(model.fit(gaps, y).summary(gaps, y))
    with pytest.raises(ValueError, match="column 'age' is missing in 900 of 900"):
        model.fit(X.assign(age=np.nan), y)
    lone = X.assign(shop=X.shop.mask(X.index == 0, "a"))
    with pytest.warns(UserWarning, match=r"reference level 'shop\[a\]' has only one row"):
        model.fit(lone, y).summary(lone, y)
    with pytest.raises(ValueError, match=r"give table\['shop'\]"):
        model.summary(lone, y, groups="shop")


def test_an_arrow_batch():
    batch = pa.RecordBatch.from_pandas(X)
    assert_allclose(
        FastHuberRegressor().fit(batch, y).predict(batch), FastHuberRegressor().fit(X, y).predict(X)
    )
