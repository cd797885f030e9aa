"""Rows and columns that may not belong together, and columns as libraries hold them."""

import datetime
import decimal
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold, cross_val_score

import fasthuber
from fasthuber import FastHuberRegressor, FastHuberRegressorCV, compat
from tests.reference import basic

X, y = basic()
x, k = X[:, 0], np.arange(500) % 4
COLUMNS = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def threads():
    with dask.config.set(scheduler="threads", num_workers=4):
        yield


def merged(**options):
    rng = np.random.default_rng(0)
    side = pd.DataFrame({"key": np.arange(50), "c": rng.normal(size=50)})
    rows = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["a", "b", "noise"])
    rows["key"] = rng.integers(50, size=2000)
    rows["y"] = 2 * rows["a"] - rows["b"] + side["c"].to_numpy()[rows["key"]] + rows["noise"] / 10
    return dd.from_pandas(rows, 8).merge(
        dd.from_pandas(side, 2), on="key", broadcast=False, **options
    )


WAYS = {
    "map_partitions": lambda f: (f.map_partitions(lambda part: part[COLUMNS]), f["y"]),
    "eval": lambda f: (f[COLUMNS], f.eval("y + 0")),
    "arrays": lambda f: (f[COLUMNS].to_dask_array(), f["y"].to_dask_array()),
    "y in memory": lambda f: (f[COLUMNS], f["y"].compute().to_numpy()),
    "other weights": lambda f: (f[COLUMNS], f["y"], da.ones(2000)),
}


@pytest.mark.filterwarnings("ignore:Computing mixed collections", "ignore:X does not have valid")
@pytest.mark.parametrize("way", WAYS)
def test_lazy_rows_after_a_merge_are_paired_or_refused(way):
    frame = merged()
    model = FastHuberRegressor().fit(frame[COLUMNS], frame["y"], 2.0)
    assert_allclose(model.coef_, [2, -1, 1], atol=0.02)
    for call in FastHuberRegressor().fit, model.score:
        with pytest.raises(ValueError, match="persist"):
            call(*WAYS[way](frame))
    with pytest.raises(ValueError, match="persist"):
        model.summary(frame[COLUMNS], frame["y"], groups=np.arange(2000) // 10)
    for sound in frame.persist(), merged(shuffle_method="tasks"):
        assert_allclose(FastHuberRegressor().fit(*WAYS[way](sound)).coef_, [2, -1, 1], atol=0.02)


def test_standardized_residuals_of_a_parquet_folder(tmp_path):
    dd.from_pandas(pd.DataFrame(X, columns=COLUMNS).assign(y=y), 3).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    model = FastHuberRegressor().fit(frame[COLUMNS], frame["y"])
    expected = (y - X @ model.coef_ - model.intercept_) / model.scale_
    assert_allclose(model.standardized_residuals(frame[COLUMNS], frame["y"]), expected, atol=1e-9)


def test_the_same_index_in_another_order_is_refused():
    frame, targets = pd.DataFrame(X, columns=COLUMNS), pd.Series(y)
    model, reordered = FastHuberRegressor().fit(frame, targets), frame.sort_values("b")
    calls = [FastHuberRegressor().fit, FastHuberRegressor().partial_fit, FastHuberRegressorCV().fit]
    calls += [model.score, model.standardized_residuals, model.summary]
    for call in [*calls, fasthuber.huber_path, fasthuber.fit_many, fasthuber.sgd]:
        with pytest.raises(ValueError, match=r"X and y have the same index labels.*to_numpy"):
            call(reordered, targets)
    for call in FastHuberRegressor().fit, model.score:
        with pytest.raises(ValueError, match="X and y have the same index labels"):
            call(dd.from_pandas(reordered, 3, sort=False), dd.from_pandas(targets, 2))
    groups = pd.Series(np.arange(500) // 10)[::-1]
    for call in model.summary, FastHuberRegressorCV(cv=GroupKFold()).fit, fasthuber.fit_many:
        with pytest.raises(ValueError, match="X and groups have the same index labels"):
            call(frame, y, groups=groups)
    by_position = FastHuberRegressor().fit(frame, targets.set_axis(range(1, 501)))
    assert_allclose(by_position.coef_, model.coef_)


@pytest.mark.parametrize("names", [[2019, 2020, 2021], [1, 2, 3], [0.5, "a", (1, 2)]], ids=str)
def test_names_of_any_type_are_checked(names):
    frame = pd.DataFrame(X, columns=names)
    model = pickle.loads(pickle.dumps(FastHuberRegressor().fit(frame, y)))
    summary, chosen = model.summary(frame, y), FastHuberRegressorCV(alphas=[0.1]).fit(frame, y)
    assert model.coef_names_.tolist() == summary.names[1:] == list(map(str, names))
    for call in model.predict, summary.fitted_interval, chosen.predict:
        assert_allclose(call(frame.set_axis(map(str, names), axis=1)), call(frame))
        with pytest.raises(ValueError, match=f"out of place:\n(- .*\n)?- {names[0]}"):
            call(frame.iloc[:, [1, 0, 2]])
        with pytest.raises(ValueError, match="unseen at fit time:\n- 7"):
            call(frame.set_axis([7, *names[1:]], axis=1))
        with pytest.warns(UserWarning, match="does not have valid feature names"):
            call(X)


def test_default_labels_count_as_no_names():
    model = FastHuberRegressor().fit(pd.DataFrame(X), y)
    assert model.coef_names_.tolist() == ["x0", "x1", "x2"]
    assert_allclose(model.predict(X), model.predict(pd.DataFrame(X)))
    with pytest.warns(UserWarning, match="fitted without feature names"):
        model.predict(pd.DataFrame(X)[[1, 0, 2]])


@pytest.mark.parametrize(("fitted", "given"), [(str, int), (int, str), (str, float)])
def test_labels_of_another_type_are_refused(fitted, given):
    zips = pd.DataFrame({"zip": 10 + k})
    model = FastHuberRegressor(categorical_features=["zip"]).fit(zips.astype(fitted), y)
    for call in model.predict, lambda table: model.partial_fit(table, y):
        with pytest.raises(ValueError, match=r"column 'zip' holds .* in the fit it held"):
            call(zips.astype(given))


def beside_x(values):
    return pd.DataFrame({"x": x, "c": pd.Series([None] * 150 + list(values)[150:], dtype=object)})


def test_object_columns_are_typed_by_all_their_cells():
    model = FastHuberRegressor(missing="drop")
    for values, plain in (1.0 * k, k), (map(decimal.Decimal, k.tolist()), k), (k > 1, k > 1):
        expected = FastHuberRegressor().fit(np.c_[x, plain][150:], y[150:]).coef_
        assert_allclose(model.fit(beside_x(values), y).coef_, expected, atol=1e-6)
    assert len(model.fit(beside_x("abcd"[j] for j in k), y).coef_) == 5
    assert model.fit(X, beside_x(y)["c"]).n_dropped_ == 150
    with pytest.raises(ValueError, match=r"column 'c'.*a date as a number"):
        model.fit(beside_x(datetime.date(2020, 1, 1 + day) for day in k), y)


@pytest.mark.parametrize(
    "holder",
    [pa.array, lambda ids: pd.array(ids, "Int64"), lambda ids: pd.Index(ids, dtype="Int64")],
)
def test_large_ids_beside_a_null_stay_apart(holder):
    ids, targets = [None] + [2**60 + 37 * (i % 100) for i in range(499)], np.r_[np.nan, y[1:]]
    model = FastHuberRegressor(missing="drop").fit(X, targets)
    assert model.summary(X, targets, groups=holder(ids)).n_clusters == (100,)


def test_arrow_dictionaries_whose_chunks_outgrow_their_indices_or_hold_a_null():
    frame = pd.DataFrame({"x": x, "c": [f"{'ab'[i // 250]}{i % 80}" for i in range(500)]})
    chunks = [pa.array(part.astype("category")) for part in (frame["c"][:250], frame["c"][250:])]
    with_null = pa.DictionaryArray.from_arrays(
        pa.array([0], pa.int8()), pa.array([None], chunks[0].type.value_type)
    )
    table = pa.table({"x": np.append(x, 0), "c": pa.chunked_array([*chunks, with_null])})
    expected = np.append(FastHuberRegressor().fit(frame, y).predict(frame), np.nan)
    for held in table, table.to_pandas(types_mapper=pd.ArrowDtype):
        model = FastHuberRegressor(missing="drop").fit(held, np.append(y, 0))
        assert_allclose(model.predict(held), expected, atol=0.01)
    with pytest.raises(ValueError, match="column 'c' declared"):
        model.fit(dd.from_pandas(held, 2), np.append(y, 0))


@pytest.mark.parametrize(
    "column",
    [
        pd.arrays.SparseArray(1.0 * k, fill_value=pd.NA),
        pa.array(k.astype(np.uint64) << np.uint64(60)),
        *(
            pa.array(map(decimal.Decimal, k.tolist()), getattr(pa, f"decimal{bits}")(7, 2))
            for bits in (32, 64, 128, 256)
        ),
    ],
    ids=lambda column: str(getattr(column, "type", "sparse")),
)
def test_other_numeric_columns(column):
    expected = FastHuberRegressor().fit(np.c_[x, k], y).predict(np.c_[x, k])
    tables = [(pa.table if isinstance(column, pa.Array) else pd.DataFrame)({"x": x, "c": column})]
    if isinstance(column, pa.Array):
        tables.append(tables[0].to_pandas(types_mapper=pd.ArrowDtype))
    for table in tables:
        assert_allclose(FastHuberRegressor().fit(table, y).predict(table), expected, atol=0.01)


def test_compat_takes_an_ordered_categorical_of_numbers():
    frame = pd.DataFrame({"x": x, "c": pd.Categorical(2 * k, ordered=True)})
    assert_allclose(
        compat.HuberRegressor().fit(frame, y).coef_,
        compat.HuberRegressor().fit(np.c_[x, 2 * k], y).coef_,
    )


def test_durations_as_labels_match_between_libraries():
    spans = np.array([-90_000_000, 500, 3_600_000, 172_800_250], "m8[ms]")[k]
    tables = [pd.DataFrame({"c": spans}), pl.DataFrame({"c": spans}), pa.table({"c": spans})]
    tables.append(pd.DataFrame({"c": pd.Series(spans.tolist(), dtype=object)}))
    for table in tables:
        model = FastHuberRegressor(categorical_features=[0]).fit(table, y + 5 * k)
        for other in tables:
            assert_allclose(model.predict(other), model.predict(table))
    bare = FastHuberRegressor(categorical_features=[0]).fit(spans[:, None], y + 5 * k)
    with pytest.warns(UserWarning, match="has feature names"):
        assert_allclose(bare.predict(tables[0]), model.predict(table))


def test_groups_are_routed_only_to_a_splitter_that_takes_them():
    params = {"groups": np.arange(500) // 25}
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(TypeError, match="groups"):
            cross_val_score(FastHuberRegressorCV(alphas=2), X, y, params=params)
        grouped = FastHuberRegressorCV(alphas=[0.01], cv=GroupKFold(2))
        assert cross_val_score(grouped, X, y, params=params, cv=2).min() > 0.9
