"""How often tests reject a true null. Bounds are about three standard errors of the simulation."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor

pytestmark = pytest.mark.slow


def rejections(draw, model, runs=300):
    """`draw` gives X, y and the arguments of `summary`. The last column has no effect."""
    found = []
    for seed in range(runs):
        X, y, options = draw(np.random.default_rng(seed))
        found.append(model.fit(X, y).summary(X, y, **options).pvalues[-1] < 0.05)
    return np.mean(found)


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 12, 40])
def test_a_level_of_few_rows(rows, clustered):
    def draw(rng):
        X = np.c_[rng.normal(size=240), np.arange(240) < rows]
        return (
            X,
            X[:, 0] + rng.normal(size=240),
            {"groups": np.arange(240) % 60 if clustered else None},
        )

    # Every warning that is not expected is an error, so the largest level must stay quiet.
    few_decide = pytest.warns(UserWarning, match="left for 'x1'|can't determine")
    with few_decide if rows <= 5 else nullcontext():
        assert 0.01 * (rows > 2) <= rejections(draw, FastHuberRegressor()) < 0.1


@pytest.mark.parametrize("rows", [3, 5])
def test_absorbed_effects_with_few_rows_a_level(rows):
    unit, pvalues = np.arange(110 * rows) // rows, []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        effect, week = rng.normal(size=110)[unit], rng.integers(40, size=len(unit))
        X = pd.DataFrame({"unit": pd.Categorical(unit), "x": effect + rng.normal(size=len(unit))})
        y = 4 * effect + rng.standard_t(3, len(unit)) * (1 + np.abs(X.x)) / 2
        model = FastHuberRegressor(tol=1e-4).fit(X, y)
        ways = None, unit, np.c_[unit, week]
        pvalues.append([model.summary(X, y, groups=groups).pvalues[0] for groups in ways])
    assert (np.mean(np.less(pvalues, 0.05), axis=0) < 0.1).all()
    widest = 1.25  # of the errors, over the true ones
    assert (np.mean(np.less(pvalues, 0.32), axis=0) > 2 * norm.sf(widest)).all()


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("model", [FastMMRegressor(), FastQuantileRegressor(quantile=0.8)], ids=str)
def test_the_other_estimators(model, clustered):
    groups = np.arange(1200) // 15

    def draw(rng):
        X, y = rng.normal(size=(1200, 2)), rng.standard_t(5, 1200)
        if clustered:
            X, y = X + rng.normal(size=(80, 2))[groups], y + rng.normal(size=80)[groups]
        return (
            X,
            y * (2 + np.tanh(X[:, 0])) if not clustered else y,
            {"groups": groups if clustered else None},
        )

    assert 0.015 < rejections(draw, model, 200) < 0.1


@pytest.mark.parametrize(("columns", "levels"), [(20, 1), (1, 120)])
def test_a_tail_quantile_with_few_rows_for_each_parameter(columns, levels):
    slopes = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame(rng.normal(size=(1200, columns))).add_prefix("x")
        X["unit"], y = pd.Categorical(np.arange(1200) % levels), rng.normal(size=1200)
        model = FastQuantileRegressor(quantile=0.9).fit(X, y)
        slopes.append(model.summary(X, y).to_frame().loc["x0"])
    slopes = pd.DataFrame(slopes)
    assert 0.7 < slopes.std_err.median() / slopes.coef.std() < 1.5
