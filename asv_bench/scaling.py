"""Threads, streams, and growth with the number of rows."""

import numpy as np

import fasthuber

from .common import FITS, Timed, allocated, dense, excess, sparse


class Threads(Timed):
    params, param_names = [1, 2], ["n_jobs"]

    def setup(self, n_jobs):
        self.data, self.csr = dense(200_000, 100), sparse(200_000, 50_000, 50)
        self.time_fit(n_jobs)
        self.time_csr_fit(n_jobs)
        self.time_large_batches(n_jobs)
        self.time_csr_batches(n_jobs)

    def time_fit(self, n_jobs):
        fasthuber.FastHuberRegressor(n_jobs=n_jobs).fit(*self.data)

    def time_csr_fit(self, n_jobs):
        fasthuber.FastHuberRegressor(alpha=1e-4, n_jobs=n_jobs).fit(*self.csr)

    def time_large_batches(self, n_jobs):
        fasthuber.sgd(*self.data, batch_size=16_384, epochs=5, random_state=0, n_jobs=n_jobs)

    def time_csr_batches(self, n_jobs):
        fasthuber.sgd(*self.csr, batch_size=2048, epochs=5, random_state=0, n_jobs=n_jobs)


def stream(name, passes, shuffle=True):
    """Stream a problem in chunks of 10,000. Returns its excess, and its threshold's ratio."""
    build, alpha = FITS[name]
    (X, y), rng = build(), np.random.default_rng(0)
    model, batch = (fasthuber.FastHuberRegressor(alpha=alpha) for _ in range(2))
    for _ in range(passes):
        order = rng.permutation(len(y)) if shuffle else np.arange(len(y))
        for rows in np.split(order, range(10_000, len(y), 10_000)):
            model.partial_fit(X[rows], y[rows])
    batch.set_params(tol=1e-9).fit(X, y)
    return excess(X, y, model.coef_, model.intercept_, batch), model.delta_ / batch.delta_


class Stream(Timed):
    params, param_names = ["flights", "flights csr"], ["data"]

    def setup(self, name):
        build, alpha = FITS[name]
        X, y = build()
        self.chunks = [(X[k:100_000:10], y[k:100_000:10]) for k in range(10)]
        self.alpha = alpha
        self.time_ten_chunks(name)

    def time_ten_chunks(self, _):
        model = fasthuber.FastHuberRegressor(alpha=self.alpha)
        for chunk in self.chunks:
            model.partial_fit(*chunk)

    def track_excess_after_one_pass(self, name):
        return stream(name, 1)[0]

    track_excess_after_one_pass.unit = "excess"


class Growth(Timed):
    """Ten times the rows should cost at most about ten times as much."""

    params, param_names = (["dense", "csr"], [50_000, 500_000]), ["layout", "rows"]

    def setup(self, layout, rows):
        self.data = dense(rows, 20) if layout == "dense" else sparse(rows, 20_000, 10)
        self.model = fasthuber.FastHuberRegressor(alpha=1e-4).fit(*self.data)

    def time_fit(self, *_):
        self.model.fit(*self.data)

    def peakmem_fit(self, *_):
        """Of the whole process: the data and the libraries too."""
        self.model.fit(*self.data)

    def track_allocated(self, *_):
        return allocated(self.time_fit)

    track_allocated.unit = "bytes"
