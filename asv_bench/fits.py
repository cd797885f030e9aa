"""The estimator."""

import numpy as np

import fasthuber

from .common import FITS, Timed, dense, excess, sparse


class Fit(Timed):
    params, param_names = list(FITS), ["data"]

    def setup(self, name):
        build, alpha = FITS[name]
        self.data = build()
        self.model = fasthuber.FastHuberRegressor(alpha=alpha).fit(*self.data)

    def time_fit(self, _):
        self.model.fit(*self.data)

    def time_predict(self, _):
        self.model.predict(self.data[0])

    def track_passes_to_tol(self, _):
        return self.model.history_[-1]["n_accesses"] / len(self.data[1])

    track_passes_to_tol.unit = "passes"

    def track_excess(self, _):
        """Anything under 1e-8 counts as 1e-8, so that noise there is no regression."""
        options = {"alpha": self.model.alpha, "delta": self.model.delta_, "tol": 1e-11}
        best = fasthuber.FastHuberRegressor(**options).fit(*self.data)
        return max(excess(*self.data, self.model.coef_, self.model.intercept_, best), 1e-8)

    track_excess.unit = "excess"


class Solver(Timed):
    params, param_names = (
        (["newton", "saga", "sdca", "sgd"], ["dense", "csr"]),
        ["solver", "layout"],
    )

    def setup(self, solver, layout):
        self.data = dense(100_000, 10) if layout == "dense" else sparse(100_000, 20_000, 20)
        self.model = fasthuber.FastHuberRegressor(alpha=1e-3, tol=1e-3, solver=solver)
        self.model.fit(*self.data)

    def time_rough_fit(self, *_):
        self.model.fit(*self.data)


class Small(Timed):
    number = 20

    def setup(self):
        self.data = dense(500, 5)
        self.time_500_rows()

    def time_500_rows(self):
        fasthuber.FastHuberRegressor().fit(*self.data)


class Narrow(Timed):
    params, param_names = ([3, 30], ["C", "F"]), ["columns", "order"]
    number = 5

    def setup(self, columns, order):
        X, y = dense(100_000, columns)
        self.data = np.asarray(X, order=order), y
        self.time_100_000_rows()

    def time_100_000_rows(self, *_):
        fasthuber.FastHuberRegressor().fit(*self.data)


class Path(Timed):
    params, param_names = [0.0, 1.0], ["l1_ratio"]

    def setup(self, l1_ratio):
        self.data = dense(50_000, 50)
        fasthuber.huber_path(*self.data, alphas=1, l1_ratio=l1_ratio)

    def time_20_alphas(self, l1_ratio):
        fasthuber.huber_path(*self.data, l1_ratio=l1_ratio)
