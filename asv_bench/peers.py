"""Other libraries, each as `fit(X, y, best, effort) -> (coef, intercept)`.

`best` is the optimum, from which a peer takes the objective, the threshold included. `effort`
counts from 0, and each step allows about twice the work.
"""

import warnings

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize
from sklearn import linear_model

import fasthuber

from .common import Timed, dense, excess, sparse

TARGET = 1e-6


def ours(X, y, best, effort):
    """It finds its own threshold, unless `best` was given one."""
    options = {**best.get_params(), "tol": 0.01 ** (effort + 1), "n_jobs": 1}
    model = fasthuber.FastHuberRegressor(**options).fit(X, y)
    return model.coef_, model.intercept_


def sgd_regressor(X, y, best, effort):
    options = {"alpha": best.alpha, "l1_ratio": best.l1_ratio, "penalty": "elasticnet"}
    model = linear_model.SGDRegressor("huber", epsilon=best.delta_, tol=None, **options)
    model.set_params(max_iter=2**effort, random_state=0).fit(X, y)
    return model.coef_, model.intercept_[0]


def huber_regressor(X, y, best, effort):
    """`best` must be at the threshold of its own objective: see `joint_optimum`."""
    alpha = best.alpha * len(y) / (best.delta_ / 1.35)
    model = linear_model.HuberRegressor(alpha=alpha, max_iter=int(4 * 1.5**effort), tol=0)
    return model.fit(X, y).coef_, model.intercept_


def joint_optimum(X, y, best):
    alpha = best.alpha * len(y) / best.scale_
    scale = fasthuber.compat.HuberRegressor(alpha=alpha).fit(X, y).scale_
    options = {"delta": 1.35 * scale, "alpha": alpha * scale / len(y), "tol": 1e-11}
    return fasthuber.FastHuberRegressor(**options).fit(X, y)


def rlm(X, y, best, effort):
    from statsmodels.api import RLM

    params = RLM(y, np.c_[X, np.ones(len(y))]).fit(maxiter=int(2 * 1.5**effort), tol=0).params
    return params[:-1], params[-1]


def skglm(X, y, best, effort):
    """X must be in Fortran order or CSC."""
    from skglm import GeneralizedLinearEstimator, datafits, penalties, solvers

    tol = (best.alpha if best.l1_ratio else best.delta_ / 100) * 0.25**effort
    solver = solvers.AndersonCD(tol=tol, max_epochs=5 * 2**effort, max_iter=20 + effort)
    penalty = penalties.L1_plus_L2(best.alpha, best.l1_ratio)
    model = GeneralizedLinearEstimator(datafits.Huber(best.delta_), penalty, solver).fit(X, y)
    return model.coef_, model.intercept_


def lbfgs(X, y, best, effort, units=1.0):
    """On the variables `coef * units`, which leaves the penalty as it is."""

    def value_and_gradient(theta):
        w = theta[:-1] / units
        r = X @ w + theta[-1] - y
        psi = np.clip(r, -best.delta_, best.delta_)
        gradient = np.append((X.T @ psi / len(y) + best.alpha * w) / units, psi.mean())
        return psi @ (r - psi / 2) / len(y) + best.alpha / 2 * w @ w, gradient

    start = np.append(np.zeros(X.shape[1]), np.median(y))
    options = {"maxiter": int(3 * 1.4**effort), "ftol": 0, "gtol": 0}
    theta = minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x
    return theta[:-1] / units, theta[-1]


def least_squares(X, y, alpha=0.0, l1_ratio=0.0):
    """scikit-learn's, with the same penalty and its own stopping rule. It is no robust fit."""
    if l1_ratio:
        return linear_model.ElasticNet(alpha, l1_ratio=l1_ratio).fit(X, y)
    model = linear_model.Ridge(alpha * len(y)) if alpha else linear_model.LinearRegression()
    return model.fit(X, y)


def by_columns(X):
    return X.tocsc() if sp.issparse(X) else np.asfortranarray(X)


class Lasso(Timed):
    """Each library with the least effort that reaches the target."""

    params, param_names = (["dense", "csr"], ["fasthuber", "skglm"]), ["layout", "library"]

    def setup(self, layout, library):
        warnings.simplefilter("ignore")
        X, y = dense(30_000, 50) if layout == "dense" else sparse(100_000, 2000, 30)
        options = {"delta": 2.0, "alpha": 0.1 if layout == "dense" else 0.01, "l1_ratio": 1.0}
        best = fasthuber.FastHuberRegressor(tol=1e-11, **options).fit(X, y)
        self.fit, X = (skglm, by_columns(X)) if library == "skglm" else (ours, X)
        for effort in range(2, 12):
            self.arguments = X, y, best, effort
            if excess(X, y, *self.fit(*self.arguments), best) <= TARGET:
                return
        raise RuntimeError(f"{library} didn't reach the target")

    def time_to_equal_accuracy(self, *_):
        self.fit(*self.arguments)
