"""The other estimators, raw tables, many small fits and the reader: time, memory and accuracy."""

import io

import numpy as np
from sklearn.datasets import dump_svmlight_file

import fasthuber

from .common import Timed, allocated, dense, needs, panel, sparse, workers_and_firms

LEAST_ERROR = 1e-8  # anything less counts as this, so that noise there is no regression


class _Job(Timed):
    """A subclass prepares `data`, and has `run`, and `error`, which judges that one's result."""

    def setup(self, *parameters):
        needs(self.name)
        self.prepare(*parameters)
        self.result = self.run()

    def time_job(self, *_):
        self.run()

    def track_allocated(self, *_):
        return allocated(self.run)

    track_allocated.unit = "bytes"

    def track_error(self, *_):
        return max(float(self.error()), LEAST_ERROR)

    track_error.unit = "error"


class MM(_Job):
    """A tenth of the rows are far out in X. The error is the coefficients' from a clean fit's."""

    name = "FastMMRegressor"

    def prepare(self):
        X, y = dense(100_000, 10)
        self.clean = fasthuber.FastHuberRegressor().fit(X, y)
        X[::10, 0] += 1000
        self.data = X, y

    def run(self):
        return fasthuber.FastMMRegressor().fit(*self.data)

    def error(self):
        return np.abs(self.result.coef_ - self.clean.coef_).max()


class Quantile(_Job):
    """The error is the loss above that of a tight fit."""

    name, params, param_names = "FastQuantileRegressor", [0.5, 0.99], ["quantile"]

    def prepare(self, quantile=0.9):
        self.data, self.quantile = dense(200_000, 10), quantile

    def run(self, tol=1e-6):
        return fasthuber.FastQuantileRegressor(quantile=self.quantile, tol=tol).fit(*self.data)

    def error(self):
        X, y = self.data
        r = np.array([y - model.predict(X) for model in (self.result, self.run(1e-9))])
        ours, tight = (r * (self.quantile - (r < 0))).mean(axis=1)
        return ours - tight


class CrossValidation(_Job):
    """The error is the coefficients' from those of a fit to eight times the rows."""

    name = "FastHuberRegressorCV"

    def prepare(self):
        X, y = dense(80_000, 30)
        self.data, self.best = (X[:10_000], y[:10_000]), fasthuber.FastHuberRegressor().fit(X, y)

    def run(self):
        return fasthuber.FastHuberRegressorCV(l1_ratio=1.0).fit(*self.data)

    def error(self):
        return np.abs(self.result.coef_ - self.best.coef_).max()


class Table(_Job):
    """A fit with clustered errors. The error is the slopes' from a tight fit's, in those errors."""

    name, params = "fit_many", ([50_000, 500_000], [500, 5000])  # tables came in the same release
    param_names = ["rows", "levels"]

    def prepare(self, rows=300_000, levels=3000):
        self.data = panel(rows, levels)

    def run(self, tol=1e-6):
        model = fasthuber.FastHuberRegressor(tol=tol).fit(*self.data)
        return model.summary(*self.data, groups=self.data[0]["unit"])

    def error(self):
        return np.abs((self.result.params - self.run(1e-10).params) / self.result.bse).max()


class HardPanel(_Job):
    """Workers who move along a ring of firms. The error is as for `Table`."""

    name = "fit_many"  # Tables came in the same release.

    def prepare(self, rows=100_000):
        self.data = workers_and_firms(rows)

    def run(self, tol=1e-6):
        model = fasthuber.FastHuberRegressor(tol=tol).fit(*self.data)
        return model.summary(*self.data, groups=self.data[0]["worker"])

    def error(self):
        return np.abs((self.result.params - self.run(1e-10).params) / self.result.bse).max()


class TextCrossValidation(_Job):
    """The default L1 cross-validation on wide sparse data. The error is that of held-out rows."""

    name, params, param_names = "FastHuberRegressorCV", [500, 4000], ["rows"]

    def prepare(self, rows):
        X, y = sparse(rows + 1000, 20_000, 80)
        self.data, self.held_out = (X[:rows], y[:rows]), (X[rows:], y[rows:])

    def run(self):
        return fasthuber.FastHuberRegressorCV(l1_ratio=1.0).fit(*self.data)

    def error(self):
        return np.abs(self.result.predict(self.held_out[0]) - self.held_out[1]).mean()


class Many(_Job):
    """Fits of 100 × 5. The error is the coefficients' from those of the estimator."""

    name, count = "fit_many", 3000

    def prepare(self):
        self.data, self.groups = dense(100 * self.count, 5), np.arange(100 * self.count) // 100

    def run(self):
        return fasthuber.fit_many(*self.data, groups=self.groups)

    def each(self, count):
        return zip(*(np.split(a[: 100 * count], count) for a in self.data), strict=True)

    def error(self):
        alone = [fasthuber.FastHuberRegressor().fit(X, y).coef_ for X, y in self.each(50)]
        return np.abs(self.result.coefs[:50] - alone).max()


class Reader(_Job):
    """The error is the values' from those that were written."""

    name, params, param_names = "load_svmlight", [3, 16], ["digits"]

    def prepare(self, digits):
        (self.X, y), file = sparse(20_000, 50_000, 30), io.BytesIO()
        self.X.data = np.array([float(f"{x:.{digits}g}") for x in self.X.data.tolist()])
        dump_svmlight_file(self.X, y, file)
        self.text = 5 * file.getvalue()

    def run(self):
        return fasthuber.load_svmlight(io.BytesIO(self.text))

    def error(self):
        return np.abs(self.result[0].data[: self.X.nnz] - self.X.data).max()
