"""The order in which threads are given batches."""

import threading
import time

import numba
import numpy as np
import pytest

from fasthuber._data.pool import Pool
from fasthuber._kernels.compiled import sgd as batches
from fasthuber._stochastic.sgd import take_turns


@numba.njit(nogil=True)
def claim(counts, stop):
    return batches.claim(counts, 3, 2, stop)


@numba.njit(nogil=True)
def finish(counts):
    batches.finish(counts)


def test_a_phase_waits_for_all_of_the_last():
    counts = np.zeros(batches.COUNTERS, np.int64)
    for phase in ([0, 1, 2], [3, 4], [5, 6, 7], [8, 9]):
        assert [claim(counts, 11) for _ in phase] == phase
        for _ in phase:
            assert claim(counts, 11) == batches.OVER - (phase[-1] + 1)
            finish(counts)
    assert [claim(counts, 11) for _ in range(3)] == [10, batches.OVER, batches.OVER]


@pytest.mark.parametrize("at_once", [1, 7, 100])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_turn_is_taken_once_and_in_its_phase_however_late_a_thread_is(threads, at_once):
    delays, events, workers = np.random.default_rng(0).choice([0, 0.003], 40), [], set()

    def kernel(counts, stop):
        while (turn := claim(counts, stop)) >= 0:
            workers.add(threading.get_ident())
            events.append(turn)
            time.sleep(delays[turn])
            events.append(turn)
            finish(counts)
        return turn

    with Pool(threads) as pool:
        take_turns(pool, kernel, 40, at_once, threads)
    assert sorted(events) == sorted([*range(40)] * 2)
    phases = [(turn // 5, turn % 5 >= 3) for turn in events]
    assert phases == sorted(phases)
    assert len(workers) > 1 or min(threads, at_once) == 1


@pytest.mark.parametrize("failing", range(5))
def test_an_error_in_a_turn_leaves_no_thread_waiting(failing):
    def kernel(counts, stop):
        while (turn := claim(counts, stop)) >= 0:
            time.sleep(0.003)
            if turn == failing:
                raise IndexError(turn)
            finish(counts)
        return turn

    with pytest.raises(IndexError, match=str(failing)), Pool(3) as pool:
        take_turns(pool, kernel, 40, 40, 3)


@numba.njit(nogil=True)
def count_up(tally, counts, stop):
    while True:
        turn = batches.claim(counts, 4, 1, stop)
        if turn < 0:
            return turn
        if turn % 5 < 4:
            tally[turn % 5] += tally[4] + 1
        else:
            tally[4] = tally[:4].sum() % 1009
        batches.finish(counts)


def test_racing_threads_lose_no_write():
    expected, tally = [0] * 5, np.zeros(5, np.int64)
    for _ in range(20_000):
        expected = [value + expected[4] + 1 for value in expected[:4]]
        expected.append(sum(expected) % 1009)
    with Pool(3) as pool:
        take_turns(pool, lambda *args: count_up(tally, *args), 100_000, 50_000, 3)
    assert tally.tolist() == expected
