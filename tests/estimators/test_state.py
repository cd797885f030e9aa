"""What a call may change, and what it may not."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

from fasthuber import (
    FastHuberRegressor,
    FastHuberRegressorCV,
    FastMMRegressor,
    FastQuantileRegressor,
)
from fasthuber.compat import HuberRegressor
from tests.reference import basic

X, y = basic()
ESTIMATORS = [
    FastHuberRegressor,
    FastHuberRegressorCV,
    FastMMRegressor,
    FastQuantileRegressor,
    HuberRegressor,
]
every_estimator = pytest.mark.parametrize("estimator", ESTIMATORS)


@every_estimator
@pytest.mark.parametrize("coef", [np.ones(2), np.ones(4), np.ones((3, 2))])
def test_coefficients_of_the_wrong_shape(estimator, coef):
    model = estimator().fit(X, y)
    model.coef_ = coef
    with pytest.raises(ValueError, match="coef_"):
        model.predict(sp.csr_array(X))
    model.coef_, model.intercept_ = [1, 0, 2], 1
    assert_allclose(model.predict(X), X @ [1, 0, 2] + 1)


@every_estimator
def test_a_warning_raised_as_an_error_leaves_the_model(estimator):
    model = estimator().fit(X, y).set_params(max_iter=1)
    before = pickle.dumps(model)
    with pytest.raises(ConvergenceWarning):
        model.fit(X, -(y**3))
    assert pickle.dumps(model) == before


@every_estimator
def test_a_subclass_keeps_its_attributes(estimator):
    class Centred(estimator):
        def fit(self, X, y):
            self.mean_ = X.mean(axis=0)
            return super().fit(X - self.mean_, y)

    assert_allclose(Centred().fit(X, y).mean_, X.mean(axis=0))


@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastMMRegressor, FastQuantileRegressor])
def test_summary_leaves_the_generator_alone(estimator):
    generator = np.random.RandomState(0)
    model = estimator(random_state=generator).fit(X, y)
    before = pickle.dumps(generator)
    model.summary(X, y)
    assert pickle.dumps(generator) == before


@pytest.mark.parametrize("solver", ["newton", "saga", "sdca", "sgd"])
def test_the_last_record_of_an_unconverged_fit_is_its_result(solver):
    with pytest.warns(ConvergenceWarning):
        model = FastHuberRegressor(solver=solver, alpha=1e-3, max_iter=2).fit(X, y**3)
    assert (model.history_[-1]["excess"], model.history_[-1]["delta"]) == (
        model.excess_,
        model.delta_,
    )


def test_compat_takes_categories_of_numbers_as_scikit_learn_does():
    frame = pd.DataFrame({"x": X[:, 2], "rooms": pd.Categorical(np.arange(500) % 4 * 2)})
    theirs = linear_model.HuberRegressor().fit(frame, y)
    assert_allclose(HuberRegressor().fit(frame, y).predict(frame), theirs.predict(frame), atol=1e-3)
