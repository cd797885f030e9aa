"""Tables with several large factors, against least squares on their one-hots."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.linalg import lapack
from scipy.sparse.linalg import lsqr, splu

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor


def panel(kind, n=12_000):
    """Workers over six years. Firms lie on a ring, and the workers move along it or at random."""
    rng, worker = np.random.default_rng(0), np.arange(n) // 6
    firm = (
        rng.integers(400, size=n)
        if kind == "random"
        else (worker // 5 + rng.integers(2, size=n)) % 400
    )
    factors = {"worker": worker, "firm": firm}
    if kind == "three":
        factors["job"] = rng.integers(300, size=n)
    effects = sum(rng.normal(size=n)[codes] for codes in factors.values())
    X = pd.DataFrame(
        {
            "x": effects / 2 + rng.normal(size=n),
            **{k: pd.Categorical(v) for k, v in factors.items()},
        }
    )
    return X, X.x + effects + rng.standard_t(3, n)


def less_effects(X, values):
    hot = sp.hstack(
        [sp.eye_array(len(X), format="csr")[X[name].cat.codes.to_numpy()] for name in X.columns[1:]]
    ).tocsc()
    hot = hot[:, np.flatnonzero(hot.sum(axis=0))]
    solve = splu((hot.T @ hot + 1e-9 * sp.eye_array(hot.shape[1])).tocsc(), "MMD_AT_PLUS_A").solve
    return values - hot @ solve(hot.T @ values)


@pytest.mark.parametrize("kind", ["random", "ring", "three"])
def test_the_fit_and_its_error_are_those_of_the_one_hots(kind, compiled):
    X, y = panel(kind)
    x, targets = less_effects(X, np.c_[X.x, y]).T
    slope = x @ targets / (x @ x)
    model = FastHuberRegressor(delta=np.inf).fit(X, y)
    assert model.converged_ and model.history_[-1]["n_accesses"] < 30 * len(y)
    assert_allclose(model.predict(X), y - targets + slope * x, atol=2e-3)
    scores = np.bincount(X.worker.cat.codes, x * (targets - slope * x))
    errors = model.summary(X, y, groups=X.worker).bse
    assert_allclose(errors, np.linalg.norm(scores) / (x @ x), rtol=0.04)


def test_a_ring_is_factorised_unless_that_takes_too_much_memory(monkeypatch):
    (X, y), calls, dpbtrf = panel("ring"), [], lapack.dpbtrf
    monkeypatch.setattr(
        lapack, "dpbtrf", lambda *args, **named: calls.append(1) or dpbtrf(*args, **named)
    )
    direct = FastHuberRegressor().fit(X, y)
    assert calls
    calls.clear()
    # The sparse block has about 8,000 terms, but only 1,200 entries.
    monkeypatch.setattr("fasthuber._linalg.factors.MOST_FACTOR_VALUES", 2000)
    assert_allclose(FastHuberRegressor().fit(X, y).predict(X), direct.predict(X), atol=1e-6)
    assert calls
    calls.clear()
    monkeypatch.setattr("fasthuber._linalg.factors.MOST_FACTOR_VALUES", 10)
    assert_allclose(FastHuberRegressor().fit(X, y).predict(X), direct.predict(X), atol=0.05)
    assert not calls
    monkeypatch.setattr("fasthuber._linalg.factors._MOST_ITERATIONS", 3)
    with pytest.raises(ValueError, match="could not be partialled out"):
        direct.summary(X, y)


@pytest.mark.parametrize("kind", ["ring", "three"])
def test_a_quantile_fit_converges(kind):
    assert FastQuantileRegressor(quantile=0.7).fit(*panel(kind)).converged_


def test_an_offset_column_without_an_intercept():
    X, y = panel("random")
    model = FastHuberRegressor(fit_intercept=False).fit(shifted := X.assign(x=X.x + 1e7), y)
    plain = FastHuberRegressor().fit(X, y)
    assert model.converged_ and model.intercept_ == 0
    assert_allclose(model.predict(shifted), plain.predict(X), atol=0.02)
    assert_allclose(model.summary(shifted, y).bse, plain.summary(X, y).bse, rtol=0.01)


def test_an_mm_summary_of_other_rows_ends():
    X, y = panel("random", 3000)
    model = FastMMRegressor().fit(X, y)
    with pytest.raises(ValueError, match="not the fit of these rows"):
        model.summary(X.assign(x=2 * np.sin(9 * X.x) + X.x), y)


def test_a_third_factor_that_meets_every_level():
    rng, pupil = np.random.default_rng(0), np.arange(30_000) // 5
    teacher = (pupil // 6 + rng.integers(-1, 2, len(pupil))) % 1000
    factors = {"pupil": pupil, "teacher": teacher, "week": rng.integers(300, size=len(pupil))}
    X = pd.DataFrame({"x": rng.normal(size=len(pupil)) + np.sin(teacher / 99), **factors})
    y = X["x"] + np.cos(teacher / 50) + rng.normal(size=len(pupil))
    model = FastHuberRegressor(delta=np.inf, categorical_features=list(factors)).fit(X, y)
    dummies = sp.hstack([sp.eye_array(k.max() + 1, format="csr")[k] for k in factors.values()])
    x, rest = (v - dummies @ lsqr(dummies, v, atol=1e-12, btol=1e-12)[0] for v in (X.x, y))
    assert model.converged_ and model.coef_[0] == pytest.approx(x @ rest / (x @ x), abs=1e-3)
    assert model.summary(X, y).bse[0] == pytest.approx(1 / np.linalg.norm(x), rel=0.03)


def test_many_levels_beside_many_reported():
    rng, unit = np.random.default_rng(0), np.arange(120_000) // 3
    X = pd.DataFrame(rng.normal(size=(len(unit), 60))).add_prefix("x")
    X = X.assign(x59=X.x59 + X.x0, unit=pd.Categorical(unit))
    y = rng.normal(size=len(unit))
    found = FastHuberRegressor(delta=np.inf).fit(X, y).summary(X, y, cov="classic")
    within = (X.iloc[:, :60] - X.groupby("unit", observed=True).transform("mean")).to_numpy()
    assert_allclose(found.bse, np.sqrt(np.diag(np.linalg.inv(within.T @ within))), rtol=0.01)
