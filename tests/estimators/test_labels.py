"""One logical table gives one fit, in any library and dtype. Labels are matched by value."""

import decimal
import pickle
import tracemalloc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor, FastHuberRegressorCV

DAY = np.datetime64("2024-01-01")
# For each kind of label, the ways to hold the codes `k` as a column.
HOLDINGS = {
    "text": [
        lambda k: pd.Series(np.array(list("pqrs"))[k]),
        lambda k: pd.Series(np.array(list("pqrs"))[k], dtype="category"),
        lambda k: pd.Series(np.array(list("pqrs"))[k], dtype=pd.ArrowDtype(pa.string())),
        lambda k: pd.Series(np.array(list("pqrs"))[k], dtype="string[pyarrow]"),
        lambda k: pd.Series(np.array(list("pqrs"))[k], dtype="string[python]"),
        lambda k: pa.array(np.array(list("pqrs"))[k], pa.string_view()),
        lambda k: pa.DictionaryArray.from_arrays(k.astype("u8"), list("pqrs")),
        lambda k: pl.Series(np.array(list("pqrs"))[k], dtype=pl.Categorical),
        lambda k: pl.Series(np.array(list("pqrs"))[k], dtype=pl.Enum(list("pqrs"))).to_arrow(
            compat_level=pl.CompatLevel.newest()
        ),
    ],
    "number": [
        lambda k: pd.Series(k),
        lambda k: pd.Series(k, dtype="Float32"),
        lambda k: pd.Series([decimal.Decimal(f"{value}.00") for value in k]),
        lambda k: pl.Series(k).cast(pl.Decimal(10, 2)),
        lambda k: pa.array(k.astype("u1")),
    ],
    "large": [
        lambda k, hold=hold: hold(k.astype("u8") + np.uint64(2**63))
        for hold in (pd.Series, pl.Series, pa.array)
    ],
    "day": [
        lambda k: pd.Series(pd.to_datetime(DAY + k)),
        lambda k: pd.Series((DAY + k).tolist()),
        lambda k: pl.Series(DAY + k),
        lambda k: pl.Series((DAY + k).astype("M8[ns]")),
        lambda k: pa.array((DAY + k).astype("M8[s]")),
    ],
    "instant": [
        lambda k: pd.Series(pd.to_datetime(DAY + k, utc=True)),
        lambda k: pd.Series(pd.to_datetime(DAY + k, utc=True)).dt.tz_convert("Asia/Tokyo"),
        lambda k: pl.Series((DAY + k).astype("M8[ms]")).dt.replace_time_zone("UTC"),
    ],
    "nanosecond": [
        lambda k, hold=hold: hold(DAY.astype("M8[ns]") + k)
        for hold in (pd.Series, pl.Series, pa.array)
    ],
}


def frame(x, labels):
    if isinstance(labels, pd.Series):
        return pd.DataFrame({"x": x, "c": labels})
    return (pl.DataFrame if isinstance(labels, pl.Series) else pa.record_batch)(
        {"x": x, "c": labels}
    )


def draw(seed, n=120):
    rng = np.random.default_rng(seed)
    x, k = rng.normal(size=n), rng.integers(4, size=n)
    return x, k, x + 5 * k + rng.standard_t(3, n)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", HOLDINGS)
def test_any_holding_fits_and_predicts_as_any_other(kind, seed):
    x, k, y = draw(seed)
    dummies = np.c_[x, k[:, None] == [1, 2, 3]]
    expected = FastHuberRegressor(tol=1e-12).fit(dummies, y).predict(dummies)
    tables = [frame(x, hold(k)) for hold in HOLDINGS[kind]]
    for table in tables:
        model = FastHuberRegressor(categorical_features=["c"], tol=1e-12).fit(table, y)
        model = pickle.loads(pickle.dumps(model))
        for other in tables:
            assert_allclose(model.predict(other), expected, atol=1e-4)
        assert len(model.partial_fit(tables[0], y).coef_) == 5


def test_names_come_from_any_table():
    x, k, y = draw(0)
    batch, years = pa.record_batch({"x": x, "k": k}), pd.DataFrame({2019: x, 2020: k})
    with pytest.raises(ValueError, match="same order"):
        FastHuberRegressor().fit(batch, y).predict(batch.select(["k", "x"]))
    with pytest.raises(ValueError, match="same order"):
        FastHuberRegressor().fit(years, y).predict(years[[2020, 2019]])
    odd = pd.DataFrame({1: x, 0: k})
    assert (
        len(
            FastHuberRegressor(categorical_features=[0])
            .fit(odd, y)
            .summary(odd, y, absorb=[0])
            .params
        )
        == 1
    )
    twice = pd.DataFrame(np.c_[x, k], columns=["a", "a"])
    assert FastHuberRegressor().fit(twice, y).coef_names_.tolist() == ["a", "a #2"]
    assert FastHuberRegressorCV(alphas=[1e-3], scoring="r2").fit(batch, y).loss_path_.max() < -0.7


def test_single_rows():
    x, k, y = draw(0)
    model = FastHuberRegressor(missing="drop").fit(frame(x, HOLDINGS["text"][0](k)), y)
    for row in {"x": 1.0, "c": "p"}, [{"x": 1.0, "c": "p"}], pd.Series({"x": 1.0, "c": "p"}):
        with pytest.raises((TypeError, ValueError), match="DataFrame"):
            model.predict(row)
    for build in pd.DataFrame, pl.DataFrame, pa.Table.from_pylist:
        for row in {"x": None, "c": "p"}, {"x": 1.0, "c": None}:
            assert np.isnan(model.predict(build([row]))).all()
    row = pd.DataFrame([{"x": 0.0, "c": "q"}])
    model.predict(row)
    model.coef_[2] = 100.0  # Nothing that predict keeps may hide this.
    assert model.predict(row)[0] == 100 + model.intercept_


def test_one_row_allocates_nothing_for_each_level():
    users = pd.DataFrame({"user": pd.Categorical(np.arange(60_000))})
    model = FastHuberRegressor(alpha=1.0, delta=1.0).fit(users, np.sin(np.arange(60_000)))
    model.predict(row := users[7:8])
    tracemalloc.start()
    model.predict(row)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30_000


def test_columns_chosen_from_parquet_files(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 6)), columns=list("abcdey"))
    with dask.config.set(scheduler="synchronous"):
        dd.from_pandas(table, 4).to_parquet(tmp_path, write_index=False)
        lazy = dd.read_parquet(tmp_path)
        model = FastHuberRegressor().fit(lazy[["a", "b"]], lazy["y"])
    assert_allclose(
        model.coef_, FastHuberRegressor().fit(table[["a", "b"]], table.y).coef_, atol=2e-3
    )
