"""The penalties that paths and cross-validation try, and what decides between them."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fasthuber import FastHuberRegressor, FastHuberRegressorCV, FastQuantileRegressor, huber_path
from tests import judge
from tests.reference import basic, problem

X, y = basic()


@pytest.mark.filterwarnings("ignore::fasthuber.LeverageWarning")
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize(("row", "value"), [(0, 1e4), (250, -999999.0), (499, 1e12)])
def test_one_bad_cell_does_not_choose_the_empty_model(l1_ratio, row, value):
    spoilt = X.copy()
    spoilt[row, 0] = value
    assert_allclose(
        FastHuberRegressorCV(l1_ratio=l1_ratio).fit(spoilt, y).coef_[1:], [-2, 3], atol=0.2
    )


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("largest", [1e2, 1e6])
def test_the_grid_reaches_small_coefficients(l1_ratio, largest):
    model = FastHuberRegressorCV(l1_ratio=l1_ratio).fit(X, y + largest * X[:, 0])
    assert_allclose(model.coef_, [largest + 1, -2, 3], atol=0.1)


@pytest.mark.parametrize("options", [{}, {"positive": True}, {"fit_intercept": False}], ids=str)
def test_a_lasso_path_starts_at_zero(options):
    for seed in range(40):
        data, targets, weights = problem(80, 6, seed)
        path = huber_path(data, targets, sample_weight=weights, alphas=2, l1_ratio=1.0, **options)
        assert not path.coefs[0].any(), seed


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_rows_of_no_weight_leave_the_grid_alone(l1_ratio):
    more = np.r_[1e6 * X, X], np.r_[-y, y]
    path = huber_path(*more, sample_weight=np.arange(1000) >= 500, l1_ratio=l1_ratio)
    assert_allclose(path.alphas, huber_path(X, y, l1_ratio=l1_ratio).alphas, rtol=1e-3)


@pytest.mark.parametrize("delta", [None, 1.0])
def test_scorers_get_a_whole_model(delta):
    def scorer(model, X, y):
        return -np.median(np.abs(model.standardized_residuals(X, y)))

    model = FastHuberRegressorCV(alphas=[1e-3, 10.0], delta=delta, scoring=scorer).fit(X, y)
    assert_allclose(model.loss_path_, 0.6745, rtol=0.3)


def test_a_path_keeps_its_solver_after_an_unconverged_alpha():
    with pytest.warns(ConvergenceWarning, match="at 3 of the alphas.*'saga'"):
        huber_path(X, y, alphas=[1.0, 0.1, 0.01], solver="saga", max_iter=1)


def test_an_sgd_path_averages_each_alpha_afresh():
    path = huber_path(X, y, alphas=[10.0, 1e-3], solver="sgd", tol=1e-3, max_iter=60)
    model = FastHuberRegressor(alpha=1e-3)
    model.coef_, model.intercept_ = path.coefs[1], path.intercepts[1]
    assert judge.excess(model, X, y, delta=path.deltas[1]) <= 1e-3


def test_too_many_alphas():
    with pytest.raises(ValueError, match=r"alphas.*limit is 100,000"):
        FastHuberRegressorCV(alphas=10**11).fit(X, y)


def test_metadata_routing():
    groups, seen = np.arange(500) // 50, []

    def metric(y_true, y_pred, shop):
        seen.append(len(set(shop)))
        return mean_absolute_error(y_true, y_pred)

    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(metric, greater_is_better=False).set_score_request(shop=True)
        model = FastHuberRegressorCV(alphas=[0.01, 1.0], cv=GroupKFold(5), scoring=scorer)
        make_pipeline(StandardScaler(), model).fit(X, y, groups=groups, shop=groups)
    assert seen == [2] * 10 and model.alpha_ == 0.01


@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastQuantileRegressor])
def test_select_from_model_keeps_what_the_lasso_kept(estimator):
    wide = np.c_[X, np.random.default_rng(0).normal(size=(500, 2))]
    model = estimator(alpha=0.1, l1_ratio=1.0)
    support = SelectFromModel(model).fit(wide, y + 50 * X[:, 0]).get_support()
    assert support.tolist() == [True] * 3 + [False] * 2
