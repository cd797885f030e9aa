import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

from fasthuber import AliasTable
from fasthuber._stochastic.samplers import sampler_for

rng = np.random.default_rng(0)
WEIGHTS = {
    "equal": np.full(49, 0.1),
    "ramp": np.arange(100.0),
    "mostly_zero": np.array([0, 0, 1, 0, 0, 0, 3, 0.0]),
    "one_heavy": np.append(np.ones(200), 2000),
    "huge": np.array([1e100, 5e99, 0, 1e99]),
    "subnormal": np.array([5e-324, 0, 1.5e-323]),
    "long": rng.uniform(1, 3, 5000) * (rng.random(5000) < 0.7),
}


def assert_follows(rows, chances):
    counts = np.bincount(rows, minlength=len(chances))
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], len(rows) * chances[chances > 0]).pvalue > 1e-4


@pytest.mark.parametrize("name", WEIGHTS)
def test_draws_follow_the_weights(name):
    weights = WEIGHTS[name]
    table = AliasTable(weights)
    assert_allclose(table.probabilities, weights / weights.sum(), rtol=1e-14)
    assert_follows(table.draw(300_000, random_state=0), weights / weights.sum())


def test_weights_too_small_to_matter_are_not_drawn():
    rows = AliasTable([1e-300, 1e100, 1e-100, 1.0, 1e100]).draw(100_000, random_state=0)
    assert_follows(rows, np.array([0, 0.5, 0, 0, 0.5]))


def test_consecutive_draws_are_independent():
    table = AliasTable([1, 2, 3, 4])
    rows = table.draw(200_000, random_state=0)
    assert_follows(4 * rows[::2] + rows[1::2], np.outer(*[table.probabilities] * 2).ravel())


def test_a_table_of_millions():
    weights = np.tile([0.0, 1, 5, 2], 600_000) * np.repeat([1, 3], 1_200_000)
    rows = AliasTable(weights).draw(2_400_000, random_state=0)
    assert_follows(rows % 4 + 4 * (rows // 1_200_000), np.array([0, 1, 5, 2, 0, 3, 15, 6]) / 32)
    assert not np.array_equal(rows[:1000], rows[2**21 :][:1000])


@given(st.lists(st.just(0.0) | st.floats(0, 1e100) | st.floats(0, 3), min_size=1).filter(any))
def test_any_weights(weights):
    table = AliasTable(weights)
    counts = np.bincount(table.draw(10_000, random_state=0), minlength=len(weights))
    assert not counts[np.equal(weights, 0)].any()
    assert np.abs(counts / 10_000 - np.divide(weights, sum(weights))).max() < 5 * 0.5 / 100


def test_seeds_and_sizes():
    table = AliasTable(WEIGHTS["ramp"])
    assert_array_equal(table.draw(50, 1), table.draw(50, random_state=1))
    assert table.draw(50, 1).tolist() != table.draw(50, 2).tolist()
    assert table.draw(0).shape == (0,)


def test_a_table_owns_its_numbers():
    weights = np.array([1.0, 3.0])
    table = AliasTable(weights)
    assert weights.tolist() == [1, 3]
    weights[:] = 0
    assert table.probabilities.tolist() == [0.25, 0.75]
    assert not table.probabilities.flags.writeable


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_pickle(protocol):
    table = AliasTable(WEIGHTS["long"])
    stored = pickle.dumps(table, protocol)
    assert b"fasthuber._" not in stored
    assert_array_equal(pickle.loads(stored).probabilities, table.probabilities)
    assert_array_equal(pickle.loads(stored).draw(1000, 3), table.draw(1000, 3))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([], "weights is empty"),
        ([0, 0], "all zero"),
        ([1, -1], "negative.*row 1"),
        ([1, np.nan], "NaN at row 1"),
        ([np.inf, 1], "infinity at row 0"),
        (np.eye(2), "1-D"),
        (3, "1-D"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        AliasTable(weights)


@pytest.mark.parametrize("size", [-1, 2.0, None])
def test_bad_size(size):
    with pytest.raises((TypeError, ValueError), match="size"):
        AliasTable([1]).draw(size)


def epochs(sampling, constants, count):
    sampler = sampler_for(sampling, np.asarray(constants, float), 7)
    for _ in range(count):
        sampler.next_epoch()
        yield tuple(sampler.rows(0, sampler.n).tolist())


@pytest.mark.parametrize(
    ("sampling", "chances"), [("importance", [0.1, 0, 0.9]), ("uniform", [1 / 3] * 3)]
)
def test_independent_draws_across_epochs(sampling, chances):
    rows = np.array(list(epochs(sampling, [1, 0, 9], 4000)))
    assert_follows(rows.ravel(), np.array(chances))
    assert_follows(3 * rows[::2, 0] + rows[1::2, 0], np.outer(chances, chances).ravel())


def test_every_permutation_is_as_likely():
    counts = Counter(epochs("shuffle", np.ones(4), 4800))
    assert set(counts) == set(itertools.permutations(range(4)))
    assert chisquare(list(counts.values())).pvalue > 1e-4


def test_cyclic_is_storage_order():
    assert set(epochs("cyclic", [3, 0, 1], 3)) == {(0, 1, 2)}
