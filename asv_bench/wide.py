"""Big sparse data: hashed crosses of the flights, with the time and the peak memory of each job."""

from functools import partial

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
