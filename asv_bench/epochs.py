"""The plain methods."""

import numpy as np

import fasthuber

from .common import Timed, dense, excess, needs, sparse

LAYOUTS = {
    "dense 10": lambda n: dense(n, 10),
    "dense 100": lambda n: dense(n, 100),
    "dense 100 f32": lambda n: dense(n, 100, np.float32),
    "csr 8": lambda n: sparse(n, 100_000, 8),
    "csr 50": lambda n: sparse(n, 50_000, 50),
}


class _Epochs(Timed):
    def prepare(self, layout, n, **options):
        self.data, self.options = LAYOUTS[layout](n), {"random_state": 0, **options}
        fasthuber.sgd(*self.data, epochs=1, **self.options)

    def time_five_epochs(self, *_):
        fasthuber.sgd(*self.data, epochs=5, **self.options)


class Layout(_Epochs):
    params, param_names = (list(LAYOUTS), [20_000, 500_000]), ["layout", "rows"]

    def setup(self, layout, rows):
        self.prepare(layout, rows)


class Sampling(_Epochs):
    params = ["dense 10", "csr 8"], ["uniform", "shuffle", "cyclic", "tiled"]
    param_names = ["layout", "sampling"]

    def setup(self, layout, sampling):
        if sampling == "tiled":
            needs("fit_many")  # they came in the same release
        self.prepare(layout, 500_000, sampling=sampling)


class Batch(_Epochs):
    params, param_names = (["dense 10", "csr 8"], [32, 16_384]), ["layout", "batch_size"]

    def setup(self, layout, batch_size):
        self.prepare(layout, 500_000, batch_size=batch_size)


class Accuracy:
    params, param_names = ["importance", "uniform"], ["sampling"]
    unit, timeout = "excess", 600

    def track_excess_after_ten_epochs(self, sampling):
        X, y = dense(20_000, 20)
        best = fasthuber.FastHuberRegressor(delta=1.0, fit_intercept=False, tol=1e-12).fit(X, y)
        return excess(X, y, fasthuber.sgd(X, y, sampling=sampling, random_state=0).coef, 0.0, best)


class Alias(Timed):
    params, param_names = [10_000, 5_000_000], ["size"]

    def setup(self, size):
        self.weights = np.random.default_rng(0).lognormal(size=size)
        self.table = fasthuber.AliasTable(self.weights)
        self.table.draw(1)

    def time_build(self, _):
        fasthuber.AliasTable(self.weights)

    def time_draw_a_million(self, _):
        self.table.draw(1_000_000, random_state=0)
