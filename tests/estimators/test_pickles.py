"""What users stored must open in every later version. Never rewrite a stored file: add one."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fasthuber
from tests.estimators.test_optimum import words
from tests.reference import basic

X, y = basic()
STORED = sorted(Path(__file__).parent.glob("stored/format*.pickle"))

RESUMED_BY_0_1 = [0.99776, -2.04452, 3.05803, 0.04109]  # its stored stream, after the last rows


def everything():
    """One of each public object that users may keep."""
    model = fasthuber.FastHuberRegressor
    return {
        "fit": model().fit(X, y),
        "named": model().fit(pd.DataFrame(X, columns=list("abc")), y),
        "table": model(sampling=fasthuber.AliasTable(np.ones(500))).fit(X, y),
        "stream": model().partial_fit(X[:200], y[:200]).partial_fit(X[200:300], y[200:300]),
        "wide stream": model(alpha=0.01).partial_fit(*words(200, 1100)),
        "cv": fasthuber.FastHuberRegressorCV(alphas=3).fit(X, y),
        "compat": fasthuber.compat.HuberRegressor().fit(X, y),
        "summary": model().fit(X, y).summary(X, y),
        "path": fasthuber.huber_path(X, y, alphas=3),
        "result": fasthuber.gradient_descent(X, y),
    }


class _PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module in ("fasthuber", "fasthuber.compat") or module.split(".")[0] == "numpy"
        assert module.startswith("numpy") or not name.startswith("_")
        return super().find_class(module, name)


@pytest.mark.parametrize("source", [None, *STORED], ids=lambda path: path.stem if path else "new")
def test_pickles_open_whole(source):
    new = everything()
    old = _PublicOnly(io.BytesIO(source.read_bytes() if source else pickle.dumps(new))).load()
    assert STORED and set(old) == set(new)
    for kept in old, new:
        kept["stream"].partial_fit(X[300:], y[300:])
        kept["fit"].partial_fit(X, y + 0.1)
        kept["wide stream"].partial_fit(*words(200, 1100, seed=1))
    new["cv"] = fasthuber.FastHuberRegressor(alpha=old["cv"].alpha_).fit(X, y)  # grids may differ
    for name in "fit", "table", "cv", "compat":
        assert_allclose(old[name].predict(X), new[name].predict(X), atol=5e-3)
    resumed = np.append(old["stream"].coef_, old["stream"].intercept_)
    expected = np.append(new["stream"].coef_, new["stream"].intercept_)
    assert_allclose(resumed, RESUMED_BY_0_1 if source == STORED[0] else expected, atol=1e-3)
    assert_allclose(old["wide stream"].coef_, new["wide stream"].coef_, atol=0.05)
    assert old["named"].feature_names_in_.tolist() == list("abc")
    assert_allclose(old["summary"].fitted_interval(X), new["summary"].fitted_interval(X), atol=5e-3)
    assert str(old["summary"]).startswith("Huber regression")
    path = fasthuber.huber_path(X, y, alphas=old["path"].alphas)
    assert_allclose(old["path"].coefs, path.coefs, atol=5e-3)
    assert old["path"].coef_names.tolist() == old["fit"].coef_names_.tolist() == ["x0", "x1", "x2"]
    assert_allclose(old["result"].coef, new["result"].coef)


def test_a_later_format_is_refused():
    model = fasthuber.FastHuberRegressor()
    with pytest.raises(ValueError, match="upgrade fasthuber"):
        model.__setstate__({**model.__getstate__(), "format": 99})
