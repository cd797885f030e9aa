"""Results, records, callbacks, divergence and seeds."""

import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import fasthuber

from .. import reference
from .replay import SAMPLINGS, assert_close, path, point

X, y = reference.basic()
sgd = partial(fasthuber.sgd, X, y, random_state=0)
descent = partial(fasthuber.gradient_descent, X, y)
both = pytest.mark.parametrize("method", [sgd, descent], ids=["sgd", "gradient_descent"])


def column(result, key):
    return [record[key] for record in result.history]


def test_result():
    result = sgd(batch_size=7, epochs=3, alpha=0.5)
    assert (result.n_steps, result.n_accesses) == (3 * 72, 1500)
    assert (result.intercept, result.history) == (0.0, [])
    assert_close(result.step, 1 / (reference.lipschitz(X).mean() + 0.5))
    assert result.objective == fasthuber.objective(X, y, result.coef, alpha=0.5)
    stored = pickle.dumps(result)
    assert b"fasthuber._" not in stored
    assert_array_equal(pickle.loads(stored).coef, result.coef)


@both
def test_no_epochs_return_the_start(method):
    result = method(epochs=0, w0=[1, 2, 3])
    assert (result.coef.tolist(), result.n_steps, result.n_accesses) == ([1, 2, 3], 0, 0)


@pytest.mark.parametrize("every", [0.01, 0.07, 0.1, 0.3, 1, 1.5, 3])
def test_records_fall_at_each_multiple(every):
    expected = list(range(0, 1501, round(500 * every)))
    result = sgd(epochs=3, record_every=every)
    assert column(result, "n_accesses") == expected
    assert column(result, "epoch") == [count / 500 for count in expected]


@both
@pytest.mark.parametrize("every", [4, 1e308])
def test_only_the_start_is_recorded_in_a_short_run(method, every):
    assert column(method(epochs=3, record_every=every), "epoch") == [0]


def test_records_wait_for_the_end_of_a_step():
    result = sgd(epochs=1, batch_size=200, record_every=1e-9)
    assert column(result, "n_accesses") == [0, 200, 400, 500]
    assert column(descent(epochs=2, record_every=0.1), "epoch") == [0, 1, 2]


@both
def test_history_is_a_table(method):
    result = method(epochs=4, record_every=1)
    frame = pd.DataFrame(result.history)
    assert list(frame) == ["epoch", "n_accesses", "objective", "seconds"]
    assert frame.objective[0] == fasthuber.objective(X, y, np.zeros(3))
    assert frame.objective[4] == result.objective
    assert frame.seconds.is_monotonic_increasing


def test_seconds_leave_out_the_recording():
    """The callbacks and the reported seconds together fit in the whole call, at any speed."""
    spans = []

    def callback(*_):
        start = time.perf_counter()
        time.sleep(0.02)
        spans.append(time.perf_counter() - start)

    sgd(epochs=2, callback=lambda *_: None)
    start = time.perf_counter()
    result = sgd(epochs=2, callback=callback)
    assert 0 < column(result, "seconds")[-1] <= time.perf_counter() - start - sum(spans)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_recording_changes_no_bit(sampling, average, batch_size):
    run = partial(sgd, sampling=sampling, average=average, batch_size=batch_size, epochs=2)
    run = partial(run, alpha=0.1, fit_intercept=True)
    assert_array_equal(point(run(record_every=0.013)), point(run()))


@both
def test_a_callback_gets_copies(method):
    def scribble(record, coef):
        record.clear()
        coef[:] = np.nan

    result = method(epochs=3, callback=scribble)
    assert column(result, "epoch") == [0, 1, 2, 3]
    assert_array_equal(result.coef, method(epochs=3).coef)


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("steps", [0, 250, 500, 1000])
def test_a_callback_stops_the_run(average, steps):
    settings = {"epochs": 2, "average": average, "alpha": 0.1, "random_state": 0}
    result = sgd(record_every=0.5, callback=lambda r, _: r["n_accesses"] >= steps, **settings)
    assert result.n_steps == result.history[-1]["n_accesses"] == steps
    assert_close(point(result), [np.zeros(4), *path(X, y, **settings)][steps])


@pytest.mark.parametrize("settings", [{}, {"average": True}, {"record_every": 0.01}])
def test_sgd_diverges_loudly(layout, settings):
    with pytest.raises(fasthuber.DivergenceError, match=r"epoch 1\b.*step=1e\+03.*1/L is 0\.2"):
        fasthuber.sgd(layout(X), y, step=1e3, alpha=1, random_state=0, **settings)


def test_gradient_descent_diverges_loudly():
    with pytest.raises(ArithmeticError, match=r"epoch \d+.*step=1e\+03.*1/L") as caught:
        descent(step=1e3, alpha=1, epochs=500)
    assert type(pickle.loads(pickle.dumps(caught.value))) is fasthuber.DivergenceError


@both
@pytest.mark.parametrize("outlier", [0.0, 1e30])
def test_ending_above_the_start_warns_at_the_callers_line(method, outlier):
    targets = np.append(y[:-1], outlier)
    with pytest.warns(RuntimeWarning, match="above its starting objective") as caught:
        method.func(X, targets, step=1e3, schedule="constant", epochs=3, **method.keywords)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("step", [None, "line_search"])
def test_staying_at_the_optimum_does_not_warn(step):
    best = descent(epochs=300).coef
    assert_close(descent(w0=best, step=step).coef, best)


@pytest.mark.parametrize("sampling", ["importance", "uniform", "shuffle"])
def test_seeds(sampling):
    def fit(random_state):
        return sgd(sampling=sampling, epochs=1, random_state=random_state).coef.tolist()

    assert fit(1) == fit(np.int64(1)) != fit(2)
    assert fit(None) != fit(None)
    for kind in (np.random.default_rng, np.random.RandomState):
        generator = kind(1)
        assert fit(kind(1)) == fit(generator) != fit(generator)


def test_the_global_generator_is_neither_read_nor_advanced():
    shared = np.random.mtrand._rand
    original, fits = shared.get_state(), []
    try:
        for seed in (1, 2):
            shared.seed(seed)
            fits.append(sgd().coef)
            sgd(random_state=None, sampling="shuffle")
            fasthuber.AliasTable([1, 2]).draw(5)
            assert shared.random() == np.random.RandomState(seed).random()
    finally:
        shared.set_state(original)
    assert_array_equal(*fits)


def test_runs_in_two_threads_at_once_give_the_same_bits():
    run = partial(sgd, epochs=200, sampling=fasthuber.AliasTable(np.arange(1, 501)))
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run) for _ in range(4)]
    assert_array_equal([future.result().coef for future in runs], [run().coef] * 4)


INTERRUPTED = """
import signal, threading
import numpy as np
import fasthuber

signal.signal(signal.SIGINT, signal.default_int_handler)
rng = np.random.default_rng(0)
X, y = rng.normal(size=(40_000, 60)), rng.normal(size=40_000)
for method, settings in [
    (fasthuber.sgd, {"step": 1e-9}),
    (fasthuber.sgd, {"step": 1e-9, "batch_size": 40_000, "n_jobs": 2}),
    (fasthuber.gradient_descent, {"n_jobs": 2}),
]:
    method(X, y, epochs=1, **settings)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        method(X, y, epochs=10**12, **settings)
    except KeyboardInterrupt:
        timer.join()
        print("stopped with", threading.active_count())
"""


def test_ctrl_c_stops_an_endless_run_and_its_threads():
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.splitlines() == ["stopped with 1"] * 3, done.stderr


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "method",
    [fasthuber.gradient_descent, partial(fasthuber.sgd, sampling="cyclic", schedule="constant")],
)
def test_a_run_goes_on_from_another(method, sparse):
    rows = np.random.default_rng(0).normal(size=(50, 3))
    run = partial(
        method, sp.csr_array(rows) if sparse else rows, rows[:, 0] + 5, fit_intercept=True
    )
    first, whole = run(epochs=2), run(epochs=5)
    start = np.append(first.coef, first.intercept)
    resumed = run(epochs=3, w0=start)
    assert [*resumed.coef, resumed.intercept] == pytest.approx([*whole.coef, whole.intercept])
    assert start[-1] == first.intercept
    with pytest.raises(ValueError, match="w0"):
        run(w0=start, fit_intercept=False)
