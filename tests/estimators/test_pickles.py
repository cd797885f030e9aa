"""What users stored must open in every later version. Never rewrite a stored file: add one."""

import io
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fasthuber
from tests.estimators.test_optimum import words
from tests.estimators.test_stream import shops
from tests.estimators.test_tables import sales
from tests.estimators.test_wide import scattered
from tests.reference import basic

X, y = basic()
STORED = sorted(Path(__file__).parent.glob("stored/format*.pickle"))
RESUMED_BY_0_1 = [0.99776, -2.04452, 3.05803, 0.04109]  # its stored stream, after the last rows
# The first coefficients of the stored wide streams, after version 0.3.0 gave them another chunk.
RESUMED_BY_0_3 = [0.1016, -0.4558, -0.7960, 1.5018, -0.3865, 0.3234]
TABLE, SALES = sales(300, 5)
TABLE = TABLE.astype({"shop": "category", "day": "category"})
TABLE.loc[7, "price"] = np.nan
TEXT = TABLE.astype({"shop": str, "day": str})
TEXT.loc[[20, 30, 40], "price"] = np.nan
EARLY = (TEXT["shop"] != "s00000").to_numpy()  # The reference level arrives late.


def since_format_2():
    model, data = partial(fasthuber.FastHuberRegressor, missing="drop"), (TABLE, SALES)
    return {
        "raw": model().fit(*data),
        "raw stream": model().partial_fit(TABLE[:100], SALES[:100]),
        "raw cv": fasthuber.FastHuberRegressorCV(alphas=[0.01], missing="drop").fit(*data),
        "mm": fasthuber.FastMMRegressor(missing="drop").fit(*data),
        "quantile": fasthuber.FastQuantileRegressor(quantile=0.37, missing="drop").fit(*data),
        "raw summary": model().fit(*data).summary(*data),
        "absorbed": model().fit(*data).summary(*data, absorb=["shop"]),
        "raw path": fasthuber.huber_path(*data, alphas=[0.01], missing="drop"),
        "fits": fasthuber.fit_many(X, y, groups=["a", "b"] * 250),
    }


def since_format_3():
    model = fasthuber.FastHuberRegressor
    summary = model().fit(X, y).summary(X, y, groups=np.arange(500) % 50)
    return {
        "gaps": model(missing="indicator").fit(TEXT, SALES),
        "text stream": model(missing="drop").partial_fit(TEXT[EARLY], SALES[EARLY]),
        "joint summary": summary,
        "contrast": summary.contrast({"x0": 1, "x1": 1}),
        "test": summary.wald_test(["x0", "x1"]),
    }


def since_format_4():
    model, (table, targets) = fasthuber.FastHuberRegressor, shops("two factors", 6000)
    wide = scattered(sp.csr_array(X), 100_000)[0]
    return {
        "empty columns": model().fit(wide, y),
        "empty columns' path": fasthuber.huber_path(wide, y, alphas=[0.01]),
        "empty columns' summary": model().fit(wide, y).summary(wide, y),
        "many levels": model().partial_fit(table[:5000], targets[:5000]),
    }


def everything():
    """One of each public object that users may keep."""
    model = fasthuber.FastHuberRegressor
    return {
        **since_format_2(),
        **since_format_3(),
        **since_format_4(),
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


def opened(source):
    """What was stored, or else a round trip; and the same made afresh."""
    new = everything()
    return _PublicOnly(io.BytesIO(source.read_bytes() if source else pickle.dumps(new))).load(), new


def test_each_format_has_a_file():
    assert len(STORED) == fasthuber.FastHuberRegressor().__getstate__()["format"]


def reserve_tolerance(source):
    """Formats up to 3 kept a stream's rows. Without them it goes on to a sixth of an error."""
    return 5e-3 if source in STORED[:3] else 0.02


@pytest.mark.parametrize("source", [None, *STORED[3:]], ids=lambda p: p.stem if p else "new")
def test_what_format_4_added_opens_whole(source):
    old, new = opened(source)
    wide, (table, targets) = scattered(sp.csr_array(X), 100_000)[0], shops("two factors", 6000)
    for kept in old, new:
        kept["empty columns"].partial_fit(wide, y + 0.1)
        kept["many levels"].partial_fit(table[5000:], targets[5000:])
    assert_allclose(old["empty columns"].coef_, new["empty columns"].coef_, atol=5e-3)
    assert_allclose(old["many levels"].coef_[:2], new["many levels"].coef_[:2], atol=0.02)
    assert_allclose(*(kept["empty columns' path"].coefs for kept in (old, new)), atol=5e-3)
    intervals = [kept["empty columns' summary"].fitted_interval(wide) for kept in (old, new)]
    assert_allclose(*intervals, atol=5e-3)


@pytest.mark.parametrize("source", [None, *STORED[2:]], ids=lambda p: p.stem if p else "new")
def test_what_format_3_added_opens_whole(source):
    old, new = opened(source)
    assert_allclose(old["gaps"].predict(TEXT), new["gaps"].predict(TEXT), atol=5e-3)
    assert "price[missing]" in old["gaps"].coef_names_
    stream = old["text stream"].partial_fit(TEXT[~EARLY], SALES[~EARLY])
    whole = fasthuber.FastHuberRegressor(missing="drop").fit(TEXT, SALES)
    assert_allclose(stream.coef_, whole.coef_, atol=reserve_tolerance(source))
    for name in "joint summary", "contrast":
        assert_allclose(old[name].cov_params(), new[name].cov_params(), rtol=0.02, atol=1e-5)
    for test in old["test"], old["joint summary"].wald_test(["x0", "x1"]):
        assert (test.df, test.statistic) == (2, pytest.approx(new["test"].statistic, rel=0.02))


@pytest.mark.parametrize("source", [None, *STORED[1:]], ids=lambda p: p.stem if p else "new")
def test_what_format_2_added_opens_whole(source):
    old, new = opened(source)
    for kept in old, new:
        kept["raw stream"].partial_fit(TABLE[100:], SALES[100:])
    assert_allclose(old["raw stream"].coef_, new["raw"].coef_, atol=reserve_tolerance(source))
    for name in "raw", "raw stream", "raw cv", "mm", "quantile":
        tolerance = reserve_tolerance(source) if "stream" in name else 5e-3
        assert_allclose(old[name].predict(TABLE), new[name].predict(TABLE), atol=tolerance)
        assert old[name].coef_names_[1] == "shop[s00000]" and old[name].n_dropped_ == 1
    assert_allclose(*(kept["raw summary"].fitted_interval(TABLE) for kept in (old, new)), atol=0.01)
    if source == STORED[1]:
        with pytest.raises(ValueError, match="call summary again"):
            old["absorbed"].cov_params()
    for name in "absorbed", "fits":  # The errors are those of their own release.
        was, now = (kept[name].to_frame() for kept in (old, new))
        pd.testing.assert_frame_equal(
            was, now, atol=5e-3, rtol=0.1 if source in STORED[:3] else 0.02
        )
        assert np.isfinite(old[name].conf_int()).all()
    assert_allclose(old["raw path"].coefs, new["raw path"].coefs, atol=5e-3)
    assert old["raw path"].coef_names.tolist() == new["raw"].coef_names_.tolist()


@pytest.mark.parametrize("source", [None, *STORED], ids=lambda path: path.stem if path else "new")
def test_what_format_1_had_opens_whole(source):
    old, new = opened(source)
    for kept in old, new:
        kept["stream"].partial_fit(X[300:], y[300:])
        kept["fit"].partial_fit(X, y + 0.1)
        kept["wide stream"].partial_fit(*words(200, 1100, seed=1))
    new["cv"] = fasthuber.FastHuberRegressor(alpha=old["cv"].alpha_).fit(X, y)  # grids may differ
    for name in "fit", "table", "cv", "compat":
        assert_allclose(old[name].predict(X), new[name].predict(X), atol=5e-3)
    resumed = np.append(old["stream"].coef_, old["stream"].intercept_)
    expected = np.append(new["stream"].coef_, new["stream"].intercept_)
    tolerance = reserve_tolerance(source) / 5
    assert_allclose(resumed, RESUMED_BY_0_1 if source == STORED[0] else expected, atol=tolerance)
    if source in STORED[:3]:
        assert_allclose(old["wide stream"].coef_[:6], RESUMED_BY_0_3, atol=2e-3)
    else:  # Most of its columns have under five rows, whose products a pickle doesn't hold.
        forgetful = fasthuber.FastHuberRegressor(alpha=0.01).fit(*words(200, 1100, seed=1))
        assert (
            old["wide stream"].score(*words(200, 1100)) > 0.5 > forgetful.score(*words(200, 1100))
        )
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
