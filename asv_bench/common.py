"""Problems, the measure of accuracy, and settings that the benchmarks share."""

import functools
import runpy
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp


class Timed:
    """Calls are long, and `setup` has compiled what they need."""

    number, repeat, rounds, warmup_time, timeout = 1, (3, 6, 3.0), 2, 0, 600


def _with_targets(X, rng):
    signal = X @ rng.standard_normal(X.shape[1], X.dtype)
    return X, signal + rng.standard_t(2, len(signal))


def dense(n, d, dtype=np.float64):
    """Columns share a factor, and the norms of rows vary."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), dtype)
    X += rng.standard_normal((n, 1), dtype)
    X *= np.exp(rng.standard_normal((n, 1), dtype) / 2)
    return _with_targets(X, rng)


def sparse(n, d, per_row):
    """Like counts of words: the frequency of a column is about one over its rank."""
    rng = np.random.default_rng(0)
    ranks = np.exp(rng.uniform(0, np.log(d), (n, per_row))).astype(np.int32) - 1
    columns = np.sort(rng.permutation(d).astype(np.int32)[ranks]).ravel()
    values = rng.exponential(0.5, n * per_row)
    X = sp.csr_matrix((values, columns, np.arange(n + 1) * per_row), shape=(n, d))
    X.sum_duplicates()
    return _with_targets(X, rng)


@functools.cache
def flights(kind):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "flight_delays.py"))
    table = example["load_flights"]()
    X = example[f"{kind}_features"](table)
    return X if sp.issparse(X) else np.ascontiguousarray(X, float), table["arr_delay"].to_numpy()


# name: (builder, alpha)
FITS = {
    "flights": (lambda: flights("dense"), 0.0),
    "flights csr": (lambda: flights("sparse"), 1e-5),
    "dense": (lambda: dense(200_000, 100), 0.0),
    "csr": (lambda: sparse(200_000, 50_000, 30), 1e-5),
}


def excess(X, y, coef, intercept, best):
    """How far a fit is above `best`, a tightly fitted `FastHuberRegressor`."""
    delta, l1 = best.delta_, best.alpha * best.l1_ratio

    def value(w, b):
        r = X @ w + b - y
        psi = np.clip(r, -delta, delta)
        penalty = (best.alpha - l1) / 2 * w @ w + l1 * np.abs(w).sum()
        return psi @ (r - psi / 2) / len(y) + penalty, psi @ psi / len(y) / 2

    least, unit = value(best.coef_, best.intercept_)
    return float((value(coef, intercept)[0] - least) / unit)


def seconds(call, repeats=3):
    """The least of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
