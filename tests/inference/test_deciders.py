"""Coefficients that too few rows or clusters decide are named, and ordinary ones are not."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor

UNIT, PERIOD = np.divmod(np.arange(1000), 20)
EFFECTS = {"unit": pd.Categorical(UNIT), "period": pd.Categorical(PERIOD)}
x, noise = np.random.default_rng(0).normal(size=(2, 1000))


@pytest.mark.parametrize(("treated", "warns"), [(1, True), (4, True), (25, False)])
def test_few_treated_clusters(treated, warns):
    X = pd.DataFrame({"treated": 1.0 * ((treated > UNIT) & (PERIOD >= 10)), "x": x, **EFFECTS})
    model = FastHuberRegressor().fit(X, noise)
    with pytest.warns(match="decide 'treated'. That") if warns else contextlib.nullcontext():
        model.summary(X, noise, groups=UNIT, absorb=list(EFFECTS))


def test_long_and_short_clusters_together():
    """Clusters of 2,000 rows are summed in another way than those of 500."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(40), [2000] * 20 + [500] * 20))
    X = pd.DataFrame({"x": rng.normal(3, 1, len(groups)), "few": (groups < 3) * 1.0})
    X["few"] *= rng.choice([-1, 1], len(groups))
    y = X["x"] + rng.normal(size=40)[groups] + rng.normal(size=len(groups))
    with pytest.warns(match="clusters effectively decide 'few'. That"):
        found = FastHuberRegressor(delta=np.inf).fit(X, y).summary(X, y, groups=groups)
    right = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(found.bse, right.bse, rtol=1e-6)


@pytest.mark.parametrize(("rows", "warned"), [(40, 20), (65, 0)])
def test_a_quantile_warning_follows_the_design_and_not_the_noise(rows, warned):
    """About a fifth of the rows lie near the median, so these levels expect 8 and 13 of them."""
    X = pd.DataFrame({"level": np.arange(1000) < rows})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for y in np.random.default_rng(0).normal(size=(20, 1000)):
            FastQuantileRegressor().fit(X, y).summary(X, y)
    assert len(caught) == warned


def test_a_reported_factor_that_is_the_cluster():
    X = pd.DataFrame({"x": x, "unit": EFFECTS["unit"]})
    with pytest.warns(match=r"clusters effectively decide 'intercept', 'unit\[1\]'.* and 30 more"):
        FastHuberRegressor().fit(X, noise).summary(X, noise, groups=UNIT)


@pytest.mark.parametrize("kind", [FastHuberRegressor, FastMMRegressor, FastQuantileRegressor])
def test_a_small_noisy_level(kind):
    X = pd.DataFrame({"x": x, "g": np.where(np.arange(1000) < 8, "small", "large")})
    y = x + noise * np.where(X.g == "small", 40, 1)
    with pytest.warns(match=r"(determine|decide) 'g\[small\]'[,.]"):
        kind().fit(X, y).summary(X, y)
    kind().fit(X[["x"]], y).summary(X[["x"]], y, groups=UNIT)  # Warnings are errors.


def test_a_quantile_beyond_the_data():
    with pytest.warns(match="'intercept', 'x0'"):
        FastQuantileRegressor(quantile=0.999).fit(x[:200, None], noise[:200]).summary(
            x[:200, None], noise[:200]
        )


def test_a_tail_with_few_rows_for_each_absorbed_level():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=2000), "unit": pd.Categorical(np.arange(2000) % 100)})
    y = X["x"] + rng.normal(size=2000)
    with pytest.warns(match="beyond the quantile, which affects 'x'"):
        FastQuantileRegressor(quantile=0.9).fit(X, y).summary(X, y, absorb=["unit"])
    FastQuantileRegressor().fit(X, y).summary(X, y, absorb=["unit"])  # Warnings are errors.


@pytest.mark.filterwarnings("ignore:Fewer than")
def test_a_two_way_error_is_never_near_zero():
    for seed in range(40):
        price, y = np.random.default_rng(seed).normal(size=(2, 400))
        X = pd.DataFrame({"price": price, **{name: own[:400] for name, own in EFFECTS.items()}})
        groups = np.c_[UNIT, PERIOD][:400]
        found = FastHuberRegressor().fit(X, y).summary(X, y, groups=groups, absorb=list(EFFECTS))
        assert found.bse[0] > 0.3 / 400**0.5
