"""Dask input, on a cluster of worker processes that these tests start."""

import contextlib
import logging
import os
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster, WorkerPlugin
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor, huber_path
from fasthuber._data import cluster
from fasthuber._data.blocks import Blocks
from fasthuber._data.problem import Problem
from fasthuber._data.reader import Reader
from fasthuber._models.fit import fit
from fasthuber._solvers.task import Task
from fasthuber._solvers.threshold import MedianRule
from tests import judge
from tests.estimators.test_optimum import words
from tests.reference import problem

X, y, weights = problem(3000, 11)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, silence_logs=logging.CRITICAL, **options
        ) as c,
        Client(c) as client,
    ):
        yield client


@pytest.fixture
def one_process():
    with dask.config.set(scheduler="synchronous"):
        yield


def at_the_optimum(model, X=X, y=y, weights=None):
    assert model.converged_ and judge.excess(model, X, y, weights) <= 1e-6
    local = FastHuberRegressor(**model.get_params()).fit(X, y, weights)
    assert_allclose(model.delta_, local.delta_, rtol=1e-3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("options", [{}, {"alpha": 0.05, "l1_ratio": 1, "positive": True}], ids=str)
def test_arrays(client, sparse, options):
    lazy = da.from_array(X, chunks=(700, -1 if sparse else 6))
    lazy = lazy.map_blocks(sp.csr_matrix) if sparse else lazy
    model = FastHuberRegressor(**options).fit(lazy, da.from_array(y, chunks=450), weights)
    at_the_optimum(model, weights=weights)
    assert model.n_rounds_ <= 40
    predictions = model.predict(lazy)
    assert isinstance(predictions, da.Array) and predictions.chunks == lazy.chunks[:1]
    assert_allclose(predictions.compute(), model.predict(X))


def test_frames_of_unknown_and_empty_partitions(client):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y, s=weights, flag=X[:, 0] > 0)
    frame["keep"] = (frame.index < 1000) | (frame.index > 2100)
    lazy = dd.from_pandas(frame, npartitions=6)
    lazy, frame, names = lazy[lazy.keep], frame[frame.keep], ["x0", "x2", "x3", "flag"]
    model = FastHuberRegressor().fit(lazy[names], lazy.y, lazy.s)
    assert model.feature_names_in_.tolist() == names
    assert_allclose(model.predict(lazy[names]).compute(), model.predict(frame[names]))
    at_the_optimum(model, frame[names].to_numpy(float), frame.y.to_numpy(), frame.s.to_numpy())
    assert model.score(lazy[names], lazy.y) == pytest.approx(model.score(frame[names], frame.y))
    FastHuberRegressor().fit(lazy[names], frame.y)
    with pytest.raises(ValueError, match="X and y have the same index labels"):
        FastHuberRegressor().fit(lazy[names], frame.y[::-1])
    with pytest.raises(ValueError, match="same order"):
        model.predict(lazy[names[::-1]])


class EndsOnce(WorkerPlugin):
    """The first worker to finish so many tasks exits, with the blocks and states that it holds."""

    def __init__(self, marker, tasks):
        self.marker, self.tasks = marker, tasks

    def transition(self, key, start, finish, **_):
        self.tasks -= start == "executing"
        if self.tasks == 0:
            with contextlib.suppress(FileExistsError):
                self.marker.touch(exist_ok=False)
                os._exit(1)


def test_a_lost_worker(client, tmp_path):
    before = set(client.run(os.getpid).values())
    client.register_plugin(EndsOnce(tmp_path / "ended", 90), name="ends")
    model = FastHuberRegressor().fit(da.from_array(X, chunks=(500, -1)), y)
    client.unregister_worker_plugin("ends")
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1
    at_the_optimum(model)


class Measured(Blocks):
    """Passes everything on, and notes the size of what comes back."""

    def __init__(self, blocks):
        self.blocks, self.shape, self.sizes = blocks, blocks.shape, []

    def note(self, result):
        self.sizes.append(len(pickle.dumps(result)))
        return result

    def sum(self, *args, **options):
        return self.note(self.blocks.sum(*args, **options))

    def map(self, *args, **options):
        total, states = self.blocks.map(*args, **options)
        return self.note(total), states

    def derive(self, *args):
        return self.blocks.derive(*args)

    def sample(self, size, seed=0):
        assert size <= 2000
        return self.blocks.sample(size, seed)

    def check(self, *args):
        return self.blocks.check(*args)


def test_only_summaries_and_a_sample_travel(one_process):
    tall = da.from_array(np.tile(X, (40, 1)), chunks=(60_000, -1))
    blocks = Measured(cluster.read(tall, np.tile(y, 40), None, Reader()))
    assert fit(Problem(blocks, True), Task(MedianRule(1.345), solver="auto")).converged
    assert max(blocks.sizes) < 60_000  # less than a byte for each row of a block


def test_wide_blocks_unknown_sizes_and_paths(one_process):
    wide, targets = words(2000)
    pieces = [dask.delayed(wide[k : k + 1000]) for k in (0, 1000)]
    pieces = [da.from_delayed(piece, (np.nan, wide.shape[1]), float) for piece in pieces]
    lazy = da.concatenate(pieces, allow_unknown_chunksizes=True)
    path, local = (huber_path(A, targets, alphas=[1.0, 0.01]) for A in (lazy, wide))
    fits = [wide @ found.coefs.T + found.intercepts for found in (path, local)]
    assert_allclose(*fits, atol=0.05)


def test_errors_name_the_row_among_all(one_process):
    lazy, bad = da.from_array(X, chunks=(500, -1)), X.copy()
    bad[1234, 5] = np.nan
    for data, message in [
        ((da.from_array(bad, chunks=(500, -1)), y), "NaN at row 1234, column 5"),
        ((lazy, da.from_array(bad[:, 5], chunks=700)), "y contains NaN at row 1234"),
        ((lazy, da.from_array(y[1:])), "y has 2999 values"),
        ((lazy, y, 0 * weights), "zero in every row"),
        ((lazy[:, 0], y), "2-D"),
    ]:
        with pytest.raises(ValueError, match=message):
            FastHuberRegressor().fit(*data)
    with pytest.raises(ValueError, match="NaN at row 1234"):
        FastHuberRegressor().fit(X, y).predict(da.from_array(bad, chunks=(500, -1))).compute()
    with pytest.raises(ValueError, match="solver='newton'"):
        FastHuberRegressor(solver="saga").fit(lazy, y)
    with pytest.raises(TypeError, match="lazy"):
        FastHuberRegressor().partial_fit(lazy, y)


def test_a_merge_on_a_cluster_is_paired_or_refused(client):
    left = pd.DataFrame({"key": np.arange(len(y)), "a": X[:, 0]})
    right = left[["key"]].assign(y=2 * X[:, 0] + 0.1 * X[:, 1]).sample(frac=1, random_state=0)
    merged = dd.from_pandas(left, npartitions=4).merge(dd.from_pandas(right, npartitions=3))
    with pytest.raises(ValueError, match="persist"):
        FastHuberRegressor().fit(merged[["a"]].to_dask_array(), merged.y)
    merged = merged.persist()
    model = FastHuberRegressor().fit(merged[["a"]].to_dask_array(), merged.y)
    assert model.coef_[0] == pytest.approx(2, abs=0.05)
