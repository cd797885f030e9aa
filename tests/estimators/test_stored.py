"""A stored model is small and holds no rows, and the next day's fit can start from it."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fasthuber import (
    FastHuberRegressor,
    FastHuberRegressorCV,
    FastMMRegressor,
    FastQuantileRegressor,
    huber_path,
)
from tests.estimators.test_wide import WIDE, text
from tests.estimators.test_wide import y as WIDE_TARGETS

rng = np.random.default_rng(0)
X = rng.normal(size=(12_000, 12))
y = X.sum(axis=1) + rng.standard_t(3, len(X))


def reopened(thing):
    return pickle.loads(pickle.dumps(thing))


def streamed(X, y, size, between=lambda model: model, **options):
    model = FastHuberRegressor(**options)
    for start in range(0, len(y), size):
        model = between(model.partial_fit(X[start : start + size], y[start : start + size]))
    return model


def stored_arrays(thing):
    found = []

    class Listing(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                found.append(value)

    Listing(io.BytesIO()).dump(thing)
    return found


def shows(thing, row):
    """Whether a row of a stored matrix, or a sum of neighbouring ones, points along `row`."""
    for matrix in stored_arrays(thing):
        if matrix.ndim == 2 and matrix.shape[1] >= len(row):
            levels = matrix[len(row) :, : len(row)]
            rows = np.vstack([matrix[:, : len(row)], levels.cumsum(axis=0)])
            lengths = np.linalg.norm(rows, axis=1) * np.linalg.norm(row)
            if (np.abs(rows @ row) > 0.98 * lengths).any():
                return True
    return False


@pytest.mark.parametrize(
    "model",
    [
        FastHuberRegressor(alpha=0.01),
        FastQuantileRegressor(),
        FastMMRegressor(),
        FastHuberRegressorCV(alphas=[1.0, 0.01], cv=2),
    ],
    ids=repr,
)
def test_a_pickle_grows_with_the_used_columns(model):
    assert len(pickle.dumps(model.fit(WIDE, WIDE_TARGETS))) < 100_000 < WIDE.shape[1]
    assert_array_equal(reopened(model).coef_, model.coef_)


def test_a_stored_path_grows_with_the_used_columns():
    path = huber_path(WIDE, WIDE_TARGETS, alphas=2)
    assert_array_equal(reopened(path).coefs, path.coefs)
    assert len(pickle.dumps(path)) < 10_000


@pytest.mark.parametrize("kind", ["dense", "csr", "table"])
def test_a_stored_stream_holds_no_value_of_its_rows(kind):
    table = pd.DataFrame(X).add_prefix("x").assign(zip=pd.Categorical(rng.zipf(1.5, len(X)) % 300))
    model = streamed(
        {"dense": X, "csr": sp.csr_array(X), "table": table}[kind][:1900], y[:1900], 500
    )
    for thing, expected in (vars(model), True), (model, False):
        values = np.concatenate([array.ravel() for array in stored_arrays(thing)])
        assert np.isin(values, np.c_[X, y]).any() == expected


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("kind", ["dummy", "signed", "csr", "level", "one of many levels"])
def test_a_row_alone_in_a_column_cannot_be_read_off(kind, in_chunks):
    alone = np.arange(len(X)) == 17
    levels = np.where(alone, -1, np.arange(len(X)) % (3 if kind == "level" else 1100))
    table = pd.DataFrame(X).add_prefix("x").assign(level=pd.Categorical(levels))
    data = {"dummy": np.c_[X, alone], "signed": np.c_[X, -0.3 * alone]}.get(kind, table)
    data, targets = sp.csr_array(np.c_[X, alone]) if kind == "csr" else data, y.copy()
    targets[17] = X[17].sum()
    model = FastHuberRegressor(alpha=1e-5)
    model = streamed(data, targets, 6000, alpha=1e-5) if in_chunks else model.fit(data, targets)
    assert shows(vars(model), X[17]) and not shows(model, X[17])


def test_a_hidden_column_stays_hidden_until_five_new_rows_share_it():
    model = FastHuberRegressor(alpha=1e-5)
    for start, count in (0, 4), (6000, 1):
        rows = slice(start, start + 6000)
        targets = np.where(np.arange(6000) < 4, X[rows].sum(axis=1), y[rows])
        model = reopened(model.partial_fit(np.c_[X[rows], np.arange(6000) < count], targets))
    assert not shows(model, X[6000])


def test_a_pickle_of_an_earlier_format_is_stored_again_without_its_rows():
    old = pickle.loads((Path(__file__).parent / "stored/format3.pickle").read_bytes())["stream"]
    assert len(pickle.dumps(old)) < len(pickle.dumps(vars(old))) - 300 * 8
    assert not any(len(array) == 300 for array in stored_arrays(old))


@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastMMRegressor, FastQuantileRegressor])
def test_labels_without_weight_are_not_stored(estimator):
    user = np.arange(2000) % 20
    table = pd.DataFrame({"x": X[:2000, 0], "who": pd.Categorical([f"user{k}" for k in user])})
    kept, targets = user < 10, X[:2000, 0] + user + rng.normal(size=2000)
    for rows in (table[kept], targets[kept], None), (table, targets, 1.0 * kept):
        model = estimator().fit(*rows)
        summary = model.summary(*rows[:2], sample_weight=rows[2], weight_type="frequency")
        assert not any(b"user19" in pickle.dumps(thing) for thing in (model, summary))
        assert_array_equal(reopened(model).predict(table[kept]), model.predict(table[kept]))
        again = reopened(model).summary(*rows[:2], sample_weight=rows[2], weight_type="frequency")
        assert_allclose(again.fitted_interval(table[kept]), summary.fitted_interval(table[kept]))
    if estimator is FastHuberRegressor:
        model = reopened(model).partial_fit(table[~kept], targets[~kept])
        assert_allclose(
            model.predict(table), estimator().fit(table, targets).predict(table), atol=0.02
        )


def test_a_stream_that_is_stored_after_each_chunk_goes_on():
    spoilt = np.where(np.arange(len(y)) % 20, y, 9999)
    whole = FastHuberRegressor().fit(X, spoilt)
    off = streamed(X, spoilt, 400, reopened).coef_ - whole.coef_
    assert (np.abs(off) < 0.5 * whole.summary(X, spoilt).bse[1:]).all()


def test_storing_changes_nothing_and_a_copy_goes_on_to_the_bit():
    def stored_and_copied(model):
        pickle.dumps(model)
        return copy.deepcopy(model)

    rows = X[:3000], y[:3000], 500
    assert_array_equal(streamed(*rows, stored_and_copied).coef_, streamed(*rows).coef_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["levels", "columns"])
def test_a_warm_start_beside_new_levels_or_columns(kind, compiled):
    if kind == "levels":  # The new levels sort first, so every old one changes its place.
        ids = np.where(
            np.arange(len(y)) < 11_900, rng.integers(10, 1500, len(y)), np.arange(len(y)) % 10
        )
        data, targets = (
            pd.DataFrame({"id": pd.Series(ids).map("id{:04}".format)}),
            np.sin(ids) + y / 9,
        )
        before = data[:11_900]
    else:
        data, targets = text(4000, 2000)
        before = data[:, :-3]
    old = slice(before.shape[0])
    best = FastHuberRegressor(alpha=1e-3).fit(data, targets).predict(data)
    warm = FastHuberRegressor(alpha=1e-3, warm_start=True).fit(before, targets[old])
    models = reopened(warm).set_params(max_iter=1), FastHuberRegressor(alpha=1e-3, max_iter=1)
    errors = [np.std((model.fit(data, targets).predict(data) - best)[old]) for model in models]
    assert errors[0] < 0.3 * errors[1]
