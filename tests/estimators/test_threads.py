"""Threads and memory maps."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from fasthuber import FastHuberRegressor
from fasthuber._data.pool import Pool
from tests.estimators.test_optimum import words
from tests.reference import basic


@pytest.fixture(scope="module")
def tall():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 20))
    return X, X @ rng.normal(size=20) + rng.standard_t(2, len(X))


def coefficients(X, y, **options):
    return FastHuberRegressor(**options).fit(X, y).coef_


@pytest.mark.parametrize("solver", ["auto", "newton", "saga"])
@pytest.mark.parametrize("sparse", [False, True])
def test_same_bits_for_any_thread_count(tall, solver, sparse):
    X, y = words(200_000) if sparse else tall
    pools = threadpool_info()
    one, three = (
        FastHuberRegressor(alpha=1e-3, solver=solver, tol=1e-3, n_jobs=k).fit(X, y) for k in (1, 3)
    )
    assert_array_equal(one.coef_, three.coef_)
    assert_array_equal(one.predict(X), three.predict(X))
    assert threadpool_info()[: len(pools)] == pools
    assert not [thread for thread in threading.enumerate() if "fasthuber" in thread.name]


def test_the_global_generator_has_no_part(make):
    fits = []
    for seed in range(2):
        np.random.seed(seed)  # noqa: NPY002
        fits.append(make().fit(*basic()).coef_)
        assert np.random.rand() == np.random.RandomState(seed).rand()  # noqa: NPY002
    with ThreadPoolExecutor(2) as pool:
        fits += pool.map(lambda _: make().fit(*basic()).coef_, range(2))
    assert_array_equal(fits, [fits[0]] * 4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_after_fork_and_inside_joblib(tall):
    expected = coefficients(*tall, n_jobs=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(coefficients, tall, {"n_jobs": 2}).get(120), expected)
    calls = [joblib.delayed(coefficients)(*tall, n_jobs=2)] * 2
    assert_allclose(joblib.Parallel(2)(calls), [expected] * 2, rtol=1e-12)


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
def test_a_pool_keeps_the_order_of_results_and_of_errors(threads):
    def fail_from_two(k):
        if k >= 2:
            raise ValueError(k)

    with Pool(threads) as pool:
        for count in range(13):
            assert list(pool.map(str, range(count))) == [str(k) for k in range(count)]
        for count in range(3, 13):
            with pytest.raises(ValueError, match=r"^2$"):
                list(pool.map(fail_from_two, range(count)))


def test_default_threads_respect_the_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert Pool(None).threads == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert Pool(None).threads == joblib.cpu_count()


@pytest.mark.parametrize("kind", ["C", "F", "int16", "csr"])
def test_memory_maps_are_never_loaded(tmp_path, kind):
    def mapped(array, name):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    rng = np.random.default_rng(0)
    X = rng.integers(0, 9, (100_000, 100)).astype(np.int16 if kind == "int16" else float)
    y = X @ rng.normal(size=100) + rng.standard_t(2, len(X))
    if kind == "csr":
        S = sp.csr_array(X)
        arrays = [mapped(getattr(S, name), name) for name in ("data", "indices", "indptr")]
        on_disk = sp.csr_array(tuple(arrays), shape=(len(X), 5000))
    else:
        on_disk = mapped(np.asfortranarray(X) if kind == "F" else X, "X")
    model = FastHuberRegressor(alpha=1e-3, n_jobs=1).fit(on_disk, y)
    tracemalloc.start()
    model.fit(on_disk, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.solver_ == "newton" and peak < 30e6  # X takes 80 MB as float64
    assert_allclose(model.coef_[:100], coefficients(X, y, alpha=1e-3), atol=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["FastHuberRegressor", "FastHuberRegressorCV"])
def test_ctrl_c_ends_an_endless_fit(name):
    code = f"""
import os, signal, threading, numpy as np, fasthuber
signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.random.default_rng(0).normal(size=(2000, 5))
model = fasthuber.{name}(solver="sgd", tol=1e-300, max_iter=10**9, n_jobs=2)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
model.fit(X, X[:, 0] ** 2)
"""
    FastHuberRegressor(solver="sgd", tol=0.1).fit(*basic())  # fills the cache of kernels
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert run.returncode == -signal.SIGINT, run.stderr
