"""Intervals where few rows or clusters decide a coefficient, against the methods' definitions."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor, fit_many
from tests.reference import basic

UNIT, PERIOD = np.divmod(np.arange(1000), 20)
EFFECTS = {"unit": pd.Categorical(UNIT), "period": pd.Categorical(PERIOD)}
x, noise = np.random.default_rng(0).normal(size=(2, 1000))
KINDS = [FastHuberRegressor, FastMMRegressor, FastQuantileRegressor]
few = pytest.mark.filterwarnings("ignore:Fewer than 5")


def least_squares(X, y, intercept=True, **options):
    model = FastHuberRegressor(delta=np.inf, fit_intercept=intercept, tol=1e-12)
    return model.fit(X, y, options.get("sample_weight")).summary(X, y, **options)


def jackknife(A, y, groups):
    """Refit without each cluster. Return the rescaled errors, and Satterthwaite's exact df."""
    inverse = np.linalg.pinv(A)
    # Each change of the coefficients is linear in y.
    changes = np.array([np.linalg.pinv(A * (groups != g)[:, None]) - inverse for g in set(groups)])
    overlaps = np.einsum("gji,hji->jgh", changes, changes)
    expected = np.einsum("jgg->j", overlaps)
    variances = np.square(changes @ y).sum(axis=0) * np.square(inverse).sum(axis=1) / expected
    return np.sqrt(variances), expected**2 / np.square(overlaps).sum(axis=(1, 2))


@few
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [[15] * 20, [300] + [20] * 15, [2] * 12], ids=len)
def test_clusters_get_the_jackknife(sizes, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = np.c_[groups % 5 == 0, rng.normal(3, 1, len(groups))]
    y = rng.normal(size=len(sizes))[groups] + rng.normal(size=len(groups))
    errors, df = jackknife(sm.add_constant(X), y, groups)
    found = least_squares(X, y, groups=groups)
    assert_allclose(found.bse, errors, rtol=0.02)
    assert_allclose(1 / found.df, 1 / df, rtol=0.35)


@few
@pytest.mark.parametrize("rows", [2, 3, 14])
def test_a_small_quiet_group_gets_students_interval(rows):
    small = np.arange(1000) < rows
    X, y = 1.0 * np.c_[small, ~small], noise * np.where(small, 1, 100)
    found, right = least_squares(X, y, False), stats.ttest_1samp(y[small], 0).confidence_interval()
    assert_allclose(found.conf_int()[0], right, rtol=1e-5)
    assert_allclose(found.contrast([2, 0]).conf_int()[0] / 2, right, rtol=1e-5)
    assert_allclose(found.fitted_interval(X[:1])[0], right, rtol=1e-5)
    assert_allclose(fit_many(X, y, delta=1e9, fit_intercept=False).conf_int()[0, 0], right, 1e-5)
    assert found.wald_test(["x0"]).pvalue == pytest.approx(found.pvalues[0])
    # The other group keeps its own degrees of freedom, in any combination.
    assert found.df[1] > 400 and found.contrast([0, 3]).df > 400


@pytest.mark.parametrize(
    ("treated", "message"), [(1, "determine 'treated', so"), (3, "left for 'treated',"), (25, None)]
)
def test_few_treated_clusters(treated, message):
    X = pd.DataFrame({"treated": 1.0 * ((treated > UNIT) & (PERIOD >= 10)), "x": x, **EFFECTS})
    model = FastHuberRegressor().fit(X, noise)
    with pytest.warns(match=message) if message else warnings.catch_warnings():
        found = model.summary(X, noise, groups=UNIT, absorb=list(EFFECTS))
    assert np.isnan(found.bse).tolist() == [treated == 1, False] and found.df[1] > 40


def test_a_reported_factor_that_is_the_cluster_changes_no_other_error():
    X = pd.DataFrame({"x": x, "unit": EFFECTS["unit"]})
    model = FastHuberRegressor().fit(X, noise)
    with pytest.warns(match=r"determine 'intercept', 'unit\[1\]'.* and 30 more"):
        found = model.summary(X, noise, groups=UNIT)
    assert np.isfinite(found.bse).sum() == 1
    assert_allclose(found.bse[1], model.summary(X, noise, groups=UNIT, absorb=["unit"]).bse, 0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_noisy_level(kind):
    X = pd.DataFrame({"x": x, "g": np.where(np.arange(1000) < 8, "small", "large")})
    y = x + noise * np.where(X.g == "small", 40, 1)
    with pytest.warns(match=r"(determine|left for) 'g\[small\]',"):
        kind().fit(X, y).summary(X, y)
    kind().fit(X[["x"]], y).summary(X[["x"]], y, groups=UNIT)  # Warnings are errors.


def test_a_quantile_beyond_the_data_has_no_errors():
    data = x[:200, None], noise[:200]
    with pytest.warns(match="determine 'intercept', 'x0'"):
        assert np.isnan(FastQuantileRegressor(quantile=0.999).fit(*data).summary(*data).bse).all()


def test_a_quantiles_freedom_follows_the_design_and_not_the_noise():
    X = pd.DataFrame({"level": np.arange(1000) < 100})
    targets = np.random.default_rng(0).normal(size=(5, 1000))
    found = [FastQuantileRegressor().fit(X, y).summary(X, y).df[1] for y in targets]
    assert_allclose(found, found[0], rtol=0.05)


def test_absorbed_levels_of_three_rows():
    unit, found = pd.Categorical(np.arange(360) // 3), []
    for x, y in np.random.default_rng(0).normal(size=(150, 2, 360)):
        X = pd.DataFrame({"x": x, "unit": unit})
        summary = FastHuberRegressor(tol=1e-4).fit(X, y).summary(X, y)
        found.append([*summary.params, *summary.bse])
    estimates, errors = np.transpose(found)
    assert errors.mean() == pytest.approx(estimates.std(), rel=0.15)


@pytest.mark.parametrize("periods", [2, 3])
def test_absorbed_effects_use_up_their_rank(periods):
    """Each pair of units has its own period effects, and most declared cells are unused."""
    unit, period = np.divmod(np.arange(200 * periods), periods)
    cell, n = unit // 2 * periods + period, len(unit)
    cells = pd.Categorical(cell, range(3000))
    X = pd.DataFrame({"x": x[:n], "unit": pd.Categorical(unit), "cell": cells})
    dummies = np.c_[x[:n], np.eye(200)[unit], np.eye(100 * periods)[cell]]
    inverse = np.linalg.pinv(dummies)
    r, leverages = noise[:n] - dummies @ inverse @ noise[:n], np.diag(dummies @ inverse)
    classic = np.sqrt(r @ r / (n - leverages.sum())) * np.linalg.norm(inverse[0])
    assert_allclose(least_squares(X, noise[:n], cov="classic").bse, classic, rtol=1e-4)
    sandwich = np.linalg.norm(inverse[0] * r / np.sqrt(1 - leverages))
    assert_allclose(least_squares(X, noise[:n]).bse, sandwich, rtol=0.03)


@few
def test_a_two_way_error_is_never_near_zero():
    for seed in range(40):
        price, y = np.random.default_rng(seed).normal(size=(2, 400))
        X = pd.DataFrame({"price": price, **{name: own[:400] for name, own in EFFECTS.items()}})
        groups = np.c_[UNIT, PERIOD][:400]
        found = FastHuberRegressor().fit(X, y).summary(X, y, groups=groups, absorb=list(EFFECTS))
        assert found.bse[0] > 0.3 / 400**0.5


def test_the_type_of_weights():
    (X, y), whole = basic(), np.arange(500) % 9 + 1
    with pytest.raises(ValueError, match=r"'frequency'.*'probability'"):
        least_squares(X, y, sample_weight=whole)
    with pytest.warns(match="errors are NaN.*'frequency'"):
        assert np.isnan(fit_many(X, y, sample_weight=whole).bse).all()
    assert least_squares(X, y, sample_weight=whole % 2).nobs == np.sum(whole % 2)
    assert least_squares(X, y, sample_weight=whole, groups=UNIT[::2]).nobs == 500
    survey = least_squares(X, y, sample_weight=whole / 7)
    assert survey.nobs == 500
    assert_allclose(fit_many(X, y, sample_weight=whole / 7, delta=1e9).bse[0], survey.bse, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_other_rows_or_weights_are_refused(kind):
    X, y, weights = x[:, None], x + noise, np.exp(np.sin(np.arange(1000)))
    model = kind().fit(X, y, weights)
    order = np.random.default_rng(0).permutation(1000)
    model.summary(X[order], y[order].astype(np.float32), sample_weight=3 * weights[order])
    for A, targets, given in (X, y, None), (X[9:], y[9:], weights[9:]), (-X, y, weights):
        with pytest.raises(ValueError, match="not the fit of these rows and weights"):
            model.summary(A, targets, sample_weight=given)


def test_a_table_for_a_paper():
    import maketables

    X = pd.DataFrame({"price": x, **EFFECTS})
    y = pd.Series(x + noise / 100, name="sales")
    found = [kind().fit(X, y).summary(X, y, absorb=list(EFFECTS)) for kind in KINDS[::2]]
    assert_allclose(found[0].tvalues, found[0].params / found[0].bse)
    assert "<1e-16" in str(found[0]) and "&lt;1e-16" in found[0]._repr_html_()
    text = maketables.ETable(found).make(type="tex")
    assert all(word in text for word in ("price", "sales", "unit", "1,000"))
