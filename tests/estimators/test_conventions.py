"""What scikit-learn's users expect of an estimator."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from fasthuber import (
    FastHuberRegressor,
    FastHuberRegressorCV,
    FastMMRegressor,
    FastQuantileRegressor,
)
from fasthuber.compat import HuberRegressor
from tests import judge
from tests.reference import basic

X, y = basic()


@pytest.mark.filterwarnings(
    "ignore:Over half of the rows",
    "ignore:The fit has .* parameters",
    "ignore:The held-out loss was still",
)
@parametrize_with_checks(
    [
        FastHuberRegressor(),
        FastHuberRegressorCV(alphas=3, cv=3),
        FastMMRegressor(),
        FastQuantileRegressor(),
        HuberRegressor(),
    ]
)
def test_scikit_learns_checks(estimator, check):
    if sklearn.__version__.startswith("1.6.") and "positive_only_tag" in check.func.__name__:
        pytest.skip("In that version the check itself fails for any estimator of categories")
    check(estimator)


def test_pipeline_and_grid_search():
    levels = (np.arange(500) % 7)[:, None]
    pipeline = make_pipeline(OneHotEncoder(), FastHuberRegressor())
    search = GridSearchCV(pipeline, {"fasthuberregressor__alpha": [1e-3, 10.0]})
    assert search.fit(levels, 10 * levels[:, 0] + y).best_index_ == 0
    assert search.best_score_ > 0.9


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_feature_names(frame):
    columns = dict(zip("abc", X.T, strict=True))
    model = FastHuberRegressor().fit(frame(columns), y)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame({name: columns[name] for name in "bac"}))
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_integer_columns(convert, dtype):
    whole = np.floor(np.abs(X) * 2).astype(dtype)
    expected = FastHuberRegressor().fit(whole.astype(float), y).coef_
    assert_allclose(FastHuberRegressor().fit(convert(whole), y).coef_, expected, rtol=1e-6)


def test_svmlight(make, tmp_path):
    dump_svmlight_file(X, y, str(tmp_path / "data"))
    model = make().fit(*load_svmlight_file(tmp_path / "data"))
    assert judge.excess(model, X, y) <= model.tol


def test_warm_start(make):
    model = make(warm_start=True).fit(X, y)
    first = model.coef_
    assert model.fit(X, y).n_iter_ == 0
    assert_array_equal(model.coef_, first)
    for data in (X, y * 1e4 + 3), (X, -y / 1e4), (X[:, :2], y):
        assert model.fit(*data).n_iter_ > 0
        assert judge.excess(model, *data) <= model.tol


def test_history_and_progress(make, capsys):
    model = make(verbose=True).fit(X, y)
    history = pd.DataFrame(model.history_)
    assert list(history) == ["epoch", "n_accesses", "objective", "seconds", "delta", "excess"]
    assert history.epoch.iloc[-1] == model.n_iter_ and history.delta.iloc[-1] == model.delta_
    assert history.n_accesses.is_monotonic_increasing
    assert f"excess={model.excess_:.1e}" in capsys.readouterr().err


def test_scale_and_residuals_with_a_given_threshold():
    model = FastHuberRegressor(delta=0.1).fit(X, y)
    residuals = y - model.predict(X)
    assert model.delta_ == 0.1
    assert_allclose(model.scale_, judge.scale(residuals))
    assert_allclose(model.standardized_residuals(X[:9], y[:9]), residuals[:9] / model.scale_)
    with pytest.raises(NotFittedError):
        FastHuberRegressor().standardized_residuals(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": 0}, "delta"),
        ({"epsilon": -1}, "epsilon"),
        ({"alpha": np.nan}, "alpha"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"tol": 0}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"positive": "yes"}, "positive"),
        ({"solver": "lbfgs"}, "solver"),
        ({"solver": "sdca"}, "needs alpha > 0: use 'saga'"),
        ({"solver": "sdca", "alpha": 1, "batch_size": 2}, "use 'saga'"),
        ({"solver": "sgd", "positive": True}, "use 'saga'"),
        ({"solver": "newton", "sampling": "cyclic"}, "use 'saga'"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FastHuberRegressor(**options).fit(X, y)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_refused_call_changes_nothing(method):
    model = FastHuberRegressor().fit(pd.DataFrame(X, columns=list("abc")), y)
    before, other = pickle.dumps(model), pd.DataFrame(X[:, :2], columns=["u", "v"])
    for data in (other * np.nan, y), (other, y[1:]), (other, y, -y), (other * 1e-200, y):
        with pytest.raises(ValueError):
            getattr(model, method)(*data)
    assert pickle.dumps(model) == before


def test_nothing_fitted_grows_with_the_rows():
    small, large = (FastHuberRegressor().fit(np.tile(X, (k, 1)), np.tile(y, k)) for k in (1, 200))
    assert len(pickle.dumps(large)) < 1.5 * len(pickle.dumps(small))


@pytest.mark.parametrize(
    "model", [FastHuberRegressor(), FastMMRegressor(), FastQuantileRegressor()], ids=str
)
def test_convergence_is_reported_as_a_built_in_bool(model):
    assert model.fit(X, y).converged_ is True
