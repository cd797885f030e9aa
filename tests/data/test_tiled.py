"""Tiled sampling: the expectations of importance sampling, from runs of neighbouring rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fasthuber
from fasthuber._data.pool import Pool
from fasthuber._stochastic.samplers import sampler_for
from fasthuber._stochastic.textbook import as_matrix
from tests import judge, reference

pytestmark = pytest.mark.bounds


@pytest.mark.parametrize("n", [1, 7, 5000])
@pytest.mark.parametrize("order", ["random", "sorted"])
def test_expected_counts_are_those_of_importance_sampling(n, order):
    rng = np.random.default_rng(n)
    importance = rng.lognormal(0, 1.5, n) * (np.arange(n) % 5 != 3)
    importance = np.sort(importance) if order == "sorted" else importance
    sampler = sampler_for("tiled", importance, 1, as_matrix(np.ones((n, 2)), Pool()))
    counts, expected = np.zeros(n), n * importance / importance.sum()
    for _ in range(1000):
        sampler.next_epoch()
        counts += np.bincount(sampler.rows(0, n), minlength=n) / 1000
    assert_allclose(counts, expected, atol=0.08)  # five errors of a count that rounds at random
    assert not counts[importance == 0].any() and counts.sum() == pytest.approx(n)
    assert_allclose(sampler.factors() * expected, importance > 0)


@pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)
def test_weighted_and_sorted_rows_end_where_independent_draws_do(layout):
    X, y, weights = reference.problem(60_000, 8)
    order = np.argsort(y)
    options = {"sample_weight": weights[order] * (1 + 9 * (y[order] > 2)), "fit_intercept": True}
    options |= {"random_state": 0, "step": 0.002}
    tiled, independent = (
        fasthuber.sgd(layout(X[order]), y[order], sampling=s, **options)
        for s in ("tiled", "importance")
    )
    assert tiled.objective == pytest.approx(independent.objective, rel=2e-3)


def test_a_memory_map_is_read_in_runs(tmp_path):
    X, y, _ = reference.problem(200_000, 16)
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    sampler = sampler_for("auto", np.ones(len(y)), 0, as_matrix(mapped, Pool()))
    sampler.next_epoch()
    pages = sampler.rows(0, 20_000) * X.strides[0] // 4096
    assert len(set(pages)) < 1000  # these rows fill 625, and independent draws touch 6,000
    auto, tiled = (
        fasthuber.FastHuberRegressor(solver="saga", sampling=s).fit(mapped, y)
        for s in ("auto", "tiled")
    )
    assert_array_equal(auto.coef_, tiled.coef_)
    assert judge.excess(auto, X, y) <= 1e-6
