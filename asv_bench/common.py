"""Problems, the measure of accuracy, and settings that the benchmarks share."""

import functools
import itertools
import runpy
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

import fasthuber


class Timed:
    """Calls are long, and `setup` has compiled what they need."""

    number, repeat, rounds, warmup_time, timeout = 1, (3, 6, 3.0), 2, 0, 600


def needs(name):
    """asv skips a benchmark whose `setup` raises this, as it should on a commit that is too old."""
    if not hasattr(fasthuber, name):
        raise NotImplementedError(name)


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


def ratings(n):
    """One-hots of who rated what, with a few very active users and popular items."""
    rng = np.random.default_rng(0)
    sizes = np.array([n // 100, n // 200])
    codes = (sizes * rng.random((n, 2)) ** 2).astype(np.int32) + np.int32([0, sizes[0]])
    X = sp.csr_matrix((np.ones(2 * n), codes.ravel(), np.arange(n + 1) * 2), (n, sizes.sum()))
    return _with_targets(X, rng)


def panel(n, levels):
    """A table of three numbers and two crossed factors, of which the first has so many levels."""
    (X, y), rng = dense(n, 3), np.random.default_rng(1)
    table = pd.DataFrame(X).add_prefix("x")
    for name, count in ("unit", levels), ("week", 50):
        codes = rng.integers(count, size=n)
        table[name] = pd.Categorical.from_codes(codes, range(count))
        y = y + rng.standard_normal(count)[codes]
    return table, y


@functools.cache
def flight_table():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "flight_delays.py"))
    return example["load_flights"]().dropna(subset="arr_delay", ignore_index=True)


@functools.cache
def flights():
    """Seven numbers in their own units, and the dummies of the carrier and the origin."""
    names = "dep_delay distance air_time sched_dep_time sched_arr_time month day carrier origin"
    X = pd.get_dummies(flight_table()[names.split()], drop_first=True)
    return np.ascontiguousarray(X, float), flight_table()["arr_delay"].to_numpy()


@functools.cache
def sparse_flights():
    """The departure delay in hours, and one-hots of aircraft, route, flight, hour and day."""
    table = flight_table()
    blocks = [sp.csr_matrix(table[["dep_delay"]].to_numpy() / 60)]
    for keys in "tailnum", "origin dest", "carrier flight", "origin hour", "dest date", "carrier":
        codes = table.groupby(keys.split()).ngroup().to_numpy()
        blocks.append(sp.csr_matrix((np.ones(len(codes)), codes, np.arange(len(codes) + 1))))
    return sp.hstack(blocks, format="csr"), table["arr_delay"].to_numpy()


@functools.cache
def hashed_flights(rows, bits=20):
    """Six fields of the flights and all their pairs, hashed as the fields of a click log are."""
    table = flight_table()[:rows]
    names = ["hour", "carrier", "origin", "dest", "tailnum", "day"]
    fields = [[name] for name in names] + list(map(list, itertools.combinations(names, 2)))
    hashes = [pd.util.hash_pandas_object(table[keys], index=False).to_numpy() for keys in fields]
    columns = ((np.column_stack(hashes) + np.arange(21, dtype="u8")) % (1 << bits)).astype(np.int32)
    arrays = np.ones(columns.size), columns.ravel(), np.arange(len(table) + 1, dtype=np.int32) * 21
    X = sp.csr_array(arrays, (len(table), 1 << bits))
    X.sum_duplicates()
    return X, table["arr_delay"].to_numpy()


# name: (builder, alpha)
FITS = {
    "flights": (flights, 0.0),
    "flights csr": (sparse_flights, 1e-5),
    "dense": (lambda: dense(200_000, 100), 0.0),
    "csr": (lambda: sparse(200_000, 50_000, 30), 1e-5),
    "ratings": (lambda: ratings(400_000), 1e-5),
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


def allocated(call):
    """The peak, in bytes, of what it allocates."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def seconds(call, repeats=3):
    """The least of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def workers_and_firms(n, ring=True):
    """Ten years for each worker, and a firm for every 23 workers. On a ring they mix poorly."""
    import pandas as pd

    rng, worker = np.random.default_rng(0), np.arange(n) // 10
    firm = np.arange(n) % (n // 230) if ring else rng.integers(n // 230, size=n)
    effects = rng.normal(size=n)[worker] + rng.normal(size=n)[firm]
    X = pd.DataFrame({"x": effects / 2 + rng.normal(size=n), "z": rng.normal(size=n)})
    y = X["x"] + effects + rng.standard_t(3, n)
    return X.assign(worker=pd.Categorical(worker), firm=pd.Categorical(firm)), y
