"""The drop-in class, and the conversions of docs/migrating.md."""

import inspect
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.linear_model import Ridge
from sklearn.linear_model.tests import test_huber as their_tests
from sklearn.svm import LinearSVR

from fasthuber import FastHuberRegressor, FastQuantileRegressor
from fasthuber.compat import HuberRegressor
from tests import judge
from tests.reference import basic, huber, problem

X, y, weights = problem(300, 8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", [name for name in dir(their_tests) if name.startswith("test_")])
def test_scikit_learns_own_tests(monkeypatch, name):
    monkeypatch.setattr(their_tests, "HuberRegressor", HuberRegressor)
    test = getattr(their_tests, name)
    if "csr_container" in inspect.signature(test).parameters:
        test(sp.csr_matrix)
        test(sp.csr_array)
    else:
        test()


def joint_objective(model, X, y, weights):
    losses = model.scale_ * (1 + 2 * huber((y - model.predict(X)) / model.scale_, model.epsilon))
    total = losses.sum() if weights is None else weights @ losses
    return total + model.alpha * model.coef_ @ model.coef_


def test_same_arguments_and_attributes():
    ours, theirs = HuberRegressor(), linear_model.HuberRegressor()
    assert ours.get_params() == theirs.get_params()
    ours.fit(X, y, weights), theirs.fit(X, y, weights)
    assert {name for name in vars(theirs) if name.endswith("_")} <= set(vars(ours))
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    assert_allclose(ours.scale_, theirs.scale_, rtol=1e-4)
    assert_array_equal(ours.outliers_, theirs.outliers_)


@pytest.mark.parametrize("epsilon", [1.0, 1.05, 1.35, 3.0])
@pytest.mark.parametrize("alpha", [0.0, 1e-4, 30.0])
@pytest.mark.parametrize("units", [1.0, 10.0 ** np.arange(-2, 6)], ids=["scaled", "raw"])
def test_objective_is_never_above_scikit_learns(epsilon, alpha, units):
    data, options = (X * units, y, weights), {"epsilon": epsilon, "alpha": alpha}
    ours = joint_objective(HuberRegressor(**options).fit(*data), *data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = joint_objective(linear_model.HuberRegressor(**options).fit(*data), *data)
    assert ours <= theirs * (1 + 1e-10)


def test_from_huber_regressor():
    theirs = linear_model.HuberRegressor(alpha=20.0).fit(X, y, weights)
    options = {"delta": 1.35 * theirs.scale_, "alpha": 20.0 * theirs.scale_ / weights.sum()}
    assert_allclose(FastHuberRegressor(**options).fit(X, y, weights).coef_, theirs.coef_, atol=1e-3)


@pytest.mark.parametrize("penalty", ["l2", "elasticnet"])
def test_from_sgd_regressor(penalty):
    (X, y), weights = basic(), np.arange(500) % 4.0
    theirs = linear_model.SGDRegressor(
        "huber", epsilon=0.7, alpha=0.1, penalty=penalty, tol=None, max_iter=3000, random_state=0
    )
    theirs.set_params(power_t=0.6, eta0=0.5).fit(X, y, sample_weight=weights)
    options = {"alpha": 0.1 * 500 / weights.sum(), "l1_ratio": 0.15 * (penalty != "l2")}
    ours = FastHuberRegressor(delta=0.7, **options).fit(X, y, weights)
    assert_allclose(ours.coef_, theirs.coef_, atol=0.01)


def test_from_rlm_with_another_constant():
    import statsmodels.api as sm

    X, y = basic()
    theirs = sm.RLM(y, sm.add_constant(X), M=sm.robust.norms.HuberT(t=2.0)).fit()
    ours = FastHuberRegressor(epsilon=2.0).fit(X, y)
    assert_allclose(np.append(ours.intercept_, ours.coef_), theirs.params, atol=1e-5)
    assert_allclose(ours.standardized_residuals(X, y), theirs.sresid, atol=1e-4)
    assert_allclose(ours.scale_, judge.scale(theirs.resid), rtol=1e-5)


def test_ridge_and_linear_svr():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(300, 8)), rng.integers(1, 4, 300)
    y = X[:, 0] + rng.standard_t(3, 300)
    ours = FastHuberRegressor(delta=np.inf, alpha=50 / weights.sum()).fit(X, y, weights)
    assert_allclose(ours.coef_, Ridge(50).fit(X, y, weights).coef_, atol=1e-4)
    theirs = LinearSVR(C=0.05, fit_intercept=False, tol=1e-8, max_iter=10**6, random_state=0)
    ours = FastQuantileRegressor(alpha=1 / (2 * 0.05 * 300), fit_intercept=False).fit(X, y)
    assert_allclose(ours.coef_, theirs.fit(X, y).coef_, atol=2e-3)
