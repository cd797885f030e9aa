"""Batches that threads share: NumPy's iterates, and the same bits for any thread count."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import fasthuber
from fasthuber._data.pool import Pool
from fasthuber._stochastic import sgd as batches
from fasthuber._stochastic.textbook import as_matrix

from .. import reference
from .replay import SAMPLINGS, SCHEDULES, assert_close, check_sgd, path, point

pytestmark = [pytest.mark.bounds, pytest.mark.filterwarnings("ignore:The run ended above")]
dense_and_csr = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)


@pytest.fixture(scope="module")
def tall():
    return reference.problem(30_001, 80)


def check(held, X, y, **settings):
    assert batches.count_shares(as_matrix(held, Pool()), settings["batch_size"]) > 1
    one = check_sgd(lambda _: held, X, y, epochs=2, **settings)
    for n_jobs in (2, 3, 16):
        many = fasthuber.sgd(held, y, epochs=2, random_state=5, n_jobs=n_jobs, **settings)
        assert_array_equal(point(many), point(one))
        assert many.objective == one.objective
    return one


@pytest.mark.parametrize("layout", ["C", "float32", "fortran", "csr_int32"], indirect=True)
def test_every_layout(layout, tall):
    X, y, weights = tall
    held = layout(X)
    full = {"alpha": 0.1, "fit_intercept": True, "sample_weight": weights, "average": True}
    check(held, X, y, batch_size=14_000, sampling="importance", **full)
    check(held, X, y, batch_size=30_000, sampling="shuffle", **full)  # the last batch is one row
    check(held, X, y, batch_size=25_000, sampling="uniform")


@dense_and_csr
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_options(layout, seed):
    rng = np.random.default_rng(seed)
    d = int(10 ** rng.uniform(0.4, 4.6))
    X, y, weights = reference.problem(1_200_000 // (d + 8), d, seed)
    settings = {
        "batch_size": int(rng.integers(len(y) // 12, len(y))),
        "sampling": SAMPLINGS[seed % 4],
        "schedule": rng.choice(SCHEDULES),
        "alpha": rng.choice([0.0, 0.3]),
        "average": rng.random() < 0.5,
        "fit_intercept": rng.random() < 0.5,
        "sample_weight": weights if rng.random() < 0.5 else None,
        "w0": rng.normal(size=d),
    }
    check(layout(X), X, y, **settings)


@dense_and_csr
@pytest.mark.parametrize("batch_size", [8, 23, 24])
def test_columns_in_several_ranges(layout, batch_size):
    X, y, _ = reference.problem(24, 40_003)
    check(layout(X), X, y, batch_size=batch_size, alpha=10.0, fit_intercept=True, average=True)


@pytest.mark.parametrize("shrink", [0.999, 1.0, 1.5])
def test_strong_penalty(tall, shrink):
    X, y, _ = tall
    settings = {"alpha": 1024.0, "step": shrink / 1024, "schedule": "constant", "average": True}
    check(X, X, y, batch_size=400, w0=np.ones(80), **settings)


@pytest.mark.parametrize("batch_size", [500_000, 4_000_000])
def test_kernel_calls_that_end_inside_an_epoch_or_a_step(batch_size):
    """One thread takes so many rows in two calls, and three threads take them in one."""
    X, y, _ = reference.problem(4_000_000, 2)
    check(X, X, y, batch_size=batch_size, average=True, fit_intercept=True, alpha=0.1)


@pytest.mark.parametrize("average", [False, True])
def test_records_see_the_iterates_and_change_nothing(tall, average):
    X, y, seen = tall[0][:30_000], tall[1][:30_000], []
    settings = {"batch_size": 2500, "average": average, "epochs": 2, "random_state": 1}
    watch = {"record_every": 0.25, "callback": lambda _, w: seen.append(w)}
    watched = fasthuber.sgd(X, y, n_jobs=2, **watch, **settings)
    assert_close(seen[1:], path(X, y, **settings)[2::3, :-1])
    assert_array_equal(watched.coef, fasthuber.sgd(X, y, **settings).coef)


def test_divergence_is_reported_from_threads(tall):
    with pytest.raises(fasthuber.DivergenceError, match="epoch 1"):
        fasthuber.sgd(*tall[:2], batch_size=1000, alpha=1e30, step=1.0, n_jobs=2)


@pytest.mark.parametrize("d", [10, 10**4, 10**6, 10**8])
@pytest.mark.parametrize("batch", [1, 10**3, 10**5])
def test_shares_cost_no_more_than_their_rows(d, batch):
    """A step stays O(stored values), and the shares' gradients fit the memory budget."""
    n = 10**5
    X = sp.csr_array((np.ones(10 * n), np.tile(np.arange(10), n), np.arange(n + 1) * 10), (n, d))
    shares = batches.count_shares(as_matrix(X, Pool()), batch)
    assert shares == 1 or shares * d <= min(4 * 10 * batch, 8 * d + 2**21)
