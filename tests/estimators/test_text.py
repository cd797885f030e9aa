"""L1 fits and their cross-validation on wide sparse data."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet

from fasthuber import FastHuberRegressor, FastHuberRegressorCV, huber_path
from fasthuber._linalg.l1 import CoordinateDescent
from tests.estimators.test_optimum import words

X, y = words(1200, 4000)
X = X[:, :-2]


@pytest.mark.bounds
@pytest.mark.parametrize(
    "options", [{}, {"l1_ratio": 0.5}, {"positive": True}, {"fit_intercept": False}], ids=str
)
def test_coordinate_descent_equals_scikit_learn(options, monkeypatch):
    monkeypatch.setenv("FASTHUBER_BACKEND", "numba")
    finished, minimise = [], CoordinateDescent.minimise

    def watched(*args):
        finished.append((result := minimise(*args))[2])
        return result

    monkeypatch.setattr(CoordinateDescent, "minimise", watched)
    options = {"alpha": 2e-3, "l1_ratio": 1.0, "tol": 1e-10, **options}
    model = FastHuberRegressor(delta=np.inf, **options).fit(X, y)
    assert model.converged_ and np.mean(finished) > 0.5
    peer = ElasticNet(max_iter=100_000, **options).fit(sp.csc_matrix(X.toarray()), y)
    assert_allclose(model.predict(X), peer.predict(X), atol=1e-4)


@pytest.mark.parametrize("compiled", ["numpy", "numba"], indirect=True)
def test_the_grid_brackets_the_best_penalty_and_stops_before_the_threshold_collapses(compiled):
    rng = np.random.default_rng(0)
    wide = sp.random_array((500, 3000), density=0.02, format="csr", random_state=rng)
    targets = wide[:, :15] @ np.full(15, 4.0) + rng.standard_t(4, 500) / 2
    model = FastHuberRegressorCV(l1_ratio=1.0, alphas=10, cv=3).fit(wide, targets)
    assert len(model.alphas_) == 10 and model.alphas_[-1] < model.alpha_ < model.alphas_[0]
    last = FastHuberRegressor(alpha=model.alphas_[-1], l1_ratio=1.0).fit(wide, targets)
    assert model.converged_ and last.delta_ > 0.25 * model.delta_


def test_one_progress_bar_counts_the_fits(capsys):
    huber_path(X[:, :20], y, alphas=4, verbose=True)
    assert "4/4" in capsys.readouterr().err
    model = FastHuberRegressorCV(alphas=[1.0, 0.1], cv=3, verbose=True).fit(X[:, :20], y)
    assert "6/6" in (shown := capsys.readouterr().err) and shown.count("\n") == 1
    assert not model.best_estimator_.verbose
