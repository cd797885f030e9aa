"""Bad input is refused with the argument, the fault and the first place."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp

import fasthuber

from .. import reference

X, y, weights = reference.problem(8, 3)
CALLS = {
    "sgd": fasthuber.sgd,
    "gradient_descent": fasthuber.gradient_descent,
    "objective": partial(fasthuber.objective, coef=np.zeros(3)),
    "gradient": partial(fasthuber.gradient, coef=np.zeros(3)),
}
NOT_FINITE = [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")]


def refused(message, X=X, y=y, calls=CALLS, **settings):
    for name in calls:
        with pytest.raises((TypeError, ValueError), match=message):
            CALLS[name](X, y, **settings)


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(("value", "word"), NOT_FINITE)
def test_features_that_are_not_finite(layout, value, word):
    bad = layout(changed(X, ([5, 7], [2, 0]), value))
    message = f"X contains {word} at row 5, column (2|'x2')"
    refused(message, bad)
    with pytest.raises(ValueError, match=message):
        fasthuber.lipschitz(bad)


@pytest.mark.parametrize("layout", ["C", "fortran", "strided", "csr_int32"], indirect=True)
@pytest.mark.bounds
def test_a_bad_last_value_of_a_large_matrix(layout):
    bad = layout(changed(np.ones((400_000, 3)), (-1, -1), np.nan))
    refused("NaN at row 399999, column 2", bad, np.ones(400_000), ["sgd"], n_jobs=2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("value", "word"), NOT_FINITE)
def test_vectors_that_are_not_finite(value, word, dtype):
    bad = changed(np.ones(8, dtype), [2, 6], value)
    refused(f"y contains {word} at row 2", y=bad)
    refused(f"sample_weight contains {word} at row 2", sample_weight=bad)
    refused(f"w0 contains {word} at column 2", calls=["sgd", "gradient_descent"], w0=bad[:3])
    refused(f"coef contains {word} at column 2", calls=["objective", "gradient"], coef=bad[:3])
    refused("intercept", calls=["objective", "gradient"], intercept=bad[2])


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("X contains 1e\\+200 at row 1, column 0", {"X": changed(X, (1, 0), 1e200)}),
        ("y contains -1e\\+200 at row 1", {"y": changed(y, 1, -1e200)}),
        ("X contains NaN at row 0, column 1", {"X": np.ma.masked_equal(changed(X + 9, 1, 5), 9)}),
        ("X has no rows", {"X": X[:0], "y": y[:0]}),
        ("X has no rows", {"X": sp.csr_array((0, 3)), "y": y[:0]}),
        ("X has no rows", {"X": pd.DataFrame(X[:0]), "y": y[:0]}),
        ("X has no columns", {"X": X[:, :0]}),
        ("X has no columns", {"X": pd.DataFrame(index=range(8))}),
        ("X has no rows", {"X": pl.DataFrame()}),
        ("X must be 2-D", {"X": y}),
        ("X must be 2-D", {"X": X[None]}),
        ("X must be 2-D", {"X": None}),
        ("X is not a rectangular array", {"X": [[1, 2], [3]]}),
        ("Complex.*X", {"X": X + 1j}),
        ("Complex.*X", {"X": sp.csr_array(X + 1j)}),
        ("X is not numeric", {"X": X.astype(str)}),
        ("X is not numeric at row 4, column 1", {"X": changed(X.astype(object), (4, 1), "1")}),
        ("X is lazy", {"X": pl.DataFrame(X).lazy()}),
        ("y has 7 values, but X has 8 rows", {"y": y[1:]}),
        ("y must be 1-D or a single column", {"y": X}),
        ("y must be 1-D or a single column", {"y": y[None]}),
        ("y must be dense", {"y": sp.csr_array(y[:, None])}),
        ("y is None", {"y": None}),
        ("y is not numeric", {"y": list("abcdefgh")}),
        ("sample_weight has 7 values, but X has 8 rows", {"sample_weight": weights[1:]}),
        ("sample_weight is negative.*row 4", {"sample_weight": changed(weights, [4, 6], -1)}),
        ("sample_weight is zero in every row", {"sample_weight": 0 * weights}),
    ],
)
def test_bad_data(message, arguments):
    refused(message, **arguments)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(list("abababab")),
        pd.Series(list("12121212"), dtype=object),
        pd.Series(list("abababab"), dtype="string"),
        pd.Series([1, 2] * 4, dtype="category"),
        pd.Series(pd.date_range("2020", periods=8)),
        pl.Series(list("abababab")),
        pl.Series(list("abababab"), dtype=pl.Categorical),
    ],
    ids=lambda column: str(column.dtype),
)
def test_text_and_categories_are_refused_by_name(column):
    frame = pd.DataFrame if isinstance(column, pd.Series) else pl.DataFrame
    refused(
        "X's column 'city' is not numeric.*(encode|give a date)", frame({"a": y, "city": column})
    )


@pytest.mark.parametrize(
    "column",
    [
        *(
            pd.Series([1, 0, pd.NA] + [1] * 5, dtype=t)
            for t in ("Int64", "Float32", "boolean", "O")
        ),
        pd.Series([1, 0, None] + [1] * 5, dtype="int64[pyarrow]"),
        pl.Series([1, 0, None] + [1] * 5),
        pl.Series([True, False, None] + [True] * 5),
    ],
    ids=lambda column: str(column.dtype),
)
def test_missing_values_are_nan(column):
    frame = pd.DataFrame if isinstance(column, pd.Series) else pl.DataFrame
    refused("X contains NaN at row 2, column 'b'", frame({"a": y, "b": column}))
    refused("y contains NaN at row 2", y=column)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("indices", lambda a: changed(a, 7, 3), "column index 3, outside 0 to 2, in row 2"),
        ("indices", lambda a: changed(a, 0, -1), "column index -1, outside 0 to 2, in row 0"),
        ("indices", lambda a: changed(a, -1, 2**31 - 1), "column index 2147483647.*row 7"),
        ("indices", lambda a: a[:-1], "X.indices has 23"),
        ("indices", lambda a: a.astype(float), "X.indices must be.*integers"),
        ("data", lambda a: a[:-1], r"X.data has shape \(23,\)"),
        ("indptr", lambda a: changed(a, 3, 2), "X.indptr falls at row 2"),
        ("indptr", lambda a: changed(a, 3, -1), "X.indptr falls at row 2"),
        ("indptr", lambda a: changed(a, 0, 1), "X.indptr must start at 0"),
        ("indptr", lambda a: changed(a, -1, 99), "X.indptr counts 99 values"),
        ("indptr", lambda a: a[:-1], "X.indptr must.*have 9 entries"),
    ],
)
@pytest.mark.bounds
def test_broken_csr(name, damage, message, index_type):
    broken = sp.csr_array(np.ones((8, 3)))
    broken.indices = broken.indices.astype(index_type)
    broken.indptr = broken.indptr.astype(index_type)
    setattr(broken, name, damage(getattr(broken, name)))
    refused(message, broken)


@pytest.mark.parametrize("value", [-1, 1000])
@pytest.mark.parametrize(
    ("kind", "name"), [("csc", "indices"), ("bsr", "indices"), ("coo", "row"), ("coo", "col")]
)
@pytest.mark.bounds
def test_other_broken_sparse_formats(kind, name, value):
    broken = sp.csr_array(np.ones((8, 3))).asformat(kind)
    getattr(broken, name)[0] = value
    refused(f"index {value}, outside", broken)


BAD_OPTIONS = {
    "delta": [0, -1, np.nan, np.inf, "1", None, True, 10**400],
    "alpha": [-1e-9, np.nan, np.inf, 1e200, None],
    "fit_intercept": ["no", None, 2],
    "step": [0, -1, np.nan, np.inf, "auto"],
    "schedule": ["optimal", None, ["linear"]],
    "epochs": [-1, 1.5, None, True],
    "w0": [[1, 2], np.eye(3), "abc"],
    "n_jobs": [0, 1.5, "2"],
    "record_every": [0, -1, np.nan, "epoch"],
    "callback": [1],
    "sampling": ["random", None, weights],
    "batch_size": [0, -1, 0.5, None],
    "average": ["yes", 10],
    "random_state": [-1, 0.5, "0"],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_options_out_of_range(name):
    only_sgd = name in ("sampling", "batch_size", "average", "random_state")
    calls = ["sgd"] if only_sgd else ["sgd", "gradient_descent"]
    for value in BAD_OPTIONS[name]:
        refused(name, calls=CALLS if name in ("delta", "alpha") else calls, **{name: value})


def test_a_line_search_takes_no_schedule_and_no_batches():
    refused("schedule", calls=["gradient_descent"], step="line_search", schedule="linear")
    refused("step", calls=["sgd"], step="line_search")


def test_a_table_must_reach_every_row_that_matters():
    table = fasthuber.AliasTable(changed(np.ones(8), 3, 0))  # row 3 of X is empty
    assert fasthuber.sgd(X, y, sampling=table, random_state=0).n_accesses == 80
    refused("never draw row 3.*biased", calls=["sgd"], sampling=table, fit_intercept=True)
    refused("sampling has 2 weights for 8", calls=["sgd"], sampling=fasthuber.AliasTable([1, 1]))


@pytest.mark.parametrize("bad", [np.zeros(8), -np.ones(8), np.ones(7)])
def test_lipschitz_checks_its_weights(bad):
    with pytest.raises(ValueError, match="sample_weight"):
        fasthuber.lipschitz(X, sample_weight=bad)
