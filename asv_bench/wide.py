"""Big sparse data: hashed crosses of the flights, with the time and the peak memory of each job."""

import pickle
import tempfile
from functools import partial

import numpy as np
import scipy.sparse as sp

from fasthuber import FastHuberRegressor, FastHuberRegressorCV, FastQuantileRegressor

from .common import Timed, allocated, hashed_flights, sparse

ROWS = 120_000
# name: (estimator, builder of its data). An alpha of 1 / ROWS is the default of `Ridge`.
JOBS = {
    "ridge": (FastHuberRegressor(alpha=10 / ROWS), partial(hashed_flights, ROWS)),
    "faint ridge": (FastHuberRegressor(alpha=1 / ROWS), partial(hashed_flights, ROWS)),
    "2^24 columns": (FastHuberRegressor(alpha=1 / ROWS), partial(hashed_flights, ROWS, 24)),
    "quantile": (
        FastQuantileRegressor(quantile=0.9, alpha=1 / ROWS),
        partial(hashed_flights, ROWS),
    ),
    "cross-validation": (FastHuberRegressorCV(), partial(hashed_flights, ROWS // 3)),
    "unpenalised median": (FastQuantileRegressor(), partial(sparse, 4000, 900, 20)),
}


class Wide(Timed):
    params, param_names = list(JOBS), ["job"]

    def setup(self, job):
        self.model, build = JOBS[job]
        self.data = build()
        self.time_fit(job)

    def time_fit(self, _):
        self.model.fit(*self.data)

    def track_allocated(self, job):
        return allocated(lambda: self.time_fit(job))

    track_allocated.unit = "bytes"

    def track_passes(self, _):
        return self.model.history_[-1]["n_accesses"] / len(self.data[1])

    track_passes.unit = "passes"


class Mapped(Timed):
    """The ridge again, from arrays on disk, and the size of the stored model."""

    def setup(self):
        (X, self.y), self.folder = hashed_flights(ROWS), tempfile.TemporaryDirectory()
        paths = {name: f"{self.folder.name}/{name}.npy" for name in ("data", "indices", "indptr")}
        for name, path in paths.items():
            np.save(path, getattr(X, name))
        self.X = sp.csr_array(tuple(np.load(path, "r") for path in paths.values()), X.shape)
        self.model = FastHuberRegressor(alpha=10 / ROWS).fit(self.X, self.y)

    def teardown(self):
        self.folder.cleanup()

    def time_fit(self):
        self.model.fit(self.X, self.y)

    def track_allocated(self):
        return allocated(self.time_fit)

    track_allocated.unit = "bytes"

    def track_pickle(self):
        return len(pickle.dumps(self.model))

    track_pickle.unit = "bytes"
