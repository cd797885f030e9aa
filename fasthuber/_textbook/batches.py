"""Run SGD on batches so large that threads can share their rows.

A step has two phases. Each slice of the batch, called a share, sums its gradient. Then each range
of the coefficients is updated from those sums. A share or a range is one turn, which any thread may
take. Work is counted in stored values, with `ROW_COST` more for each row.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from .._data.design import ROW_COST, Design
from .._data.pool import Pool
from .._data.sampling import Sampler
from .._kernels.arrays import Array
from .._kernels.compiled import batches, turns
from .._kernels.compiled.sgd import Rule
from .functions import Objective
from .loop import Method

# A share has about this much work or more, which hides the cache misses at its start.
_SHARE_WORK = 1 << 15
_WAKING_WORK = 1 << 18  # This much work pays for waking a thread.
_CALL_WORK = 1 << 25  # A kernel call does this much work, which takes about 0.1 s.

# The gradients of all shares hold at most this many numbers, unless there are at most 8 shares.
_MOST_SUMS = 1 << 21


# A waiting thread sleeps this long at a time, which is about what it takes to wake one.
_NAP_SECONDS = 1e-4


def take_turns(
    pool: Pool, kernel: Callable[[Array, int], int], count: int, at_once: int, threads: int
) -> None:
    """Have threads call `kernel(counts, stop)` until `count` turns are done, `at_once` a call.

    `counts` holds the shared counters of turns claimed and turns done. The kernel returns `OVER`
    when no turn below `stop` is left, or `OVER − k` if it must wait until `k` turns are done.
    """
    counts = np.zeros(turns.COUNTERS, np.int64)

    def work(stop: int) -> None:
        try:
            while needed := turns.OVER - kernel(counts, stop):
                while counts[turns.DONE] < needed:  # The late thread may need this core.
                    time.sleep(_NAP_SECONDS)
        except BaseException:  # After Ctrl-C, the other threads must neither go on nor wait.
            counts[turns.NEXT] = counts[turns.DONE] = count
            raise

    for start in range(0, count, at_once):
        list(pool.map(work, [min(start + at_once, count)] * threads))


def _row_work(X: Design) -> float:
    return X.stored / X.n + ROW_COST


def count_shares(X: Design, batch: int) -> int:
    """Choose into how many shares to cut a batch: a power of two, whatever the thread count.

    Each share costs O(d) a step, which must not outgrow the work on its rows.
    """
    work = batch * _row_work(X)
    if batch < 8 or work < max(_SHARE_WORK, X.d):
        return 1
    most = min(
        batch,
        work / max(_SHARE_WORK, 8 * X.d),
        max(64, work / _CALL_WORK),
        max(8, _MOST_SUMS / X.d),
    )
    return 1 << max(1, int(most).bit_length() - 1)


class LargeBatches(Method):
    """Runs SGD by calls of `batches.take_turns`. Where a call ends has no effect on the result."""

    def __init__(
        self, objective: Objective, sampler: Sampler, targets: Array, rule: Rule, theta: Array
    ) -> None:
        self.objective, self.sampler, self.targets, self.rule = objective, sampler, targets, rule
        X, self.pool = objective.X, objective.pool
        self.X, self.n, self.batch = X.rows, X.n, rule.batch
        self.taken = 0  # steps so far
        self.shares = count_shares(X, rule.batch)
        self.row_work = _row_work(X)
        share_work = int(rule.batch * self.row_work) // self.shares
        ranges = min(self.shares, 2 * self.shares * X.d // _SHARE_WORK + 1)
        sums = np.zeros((self.shares, X.d + 1 + batches.PADDING))
        total = np.zeros(X.d + 1 if rule.average else 0)
        self.iterate = batches.Shared(theta, total, sums, ranges)
        shares_a_call = min(self.pool.threads, self.shares) * max(1, _CALL_WORK // share_work)
        self.block = max(1, shares_a_call // self.shares)
        self.turns_a_call = shares_a_call + self.block * ranges
        self.rows = np.empty(min(self.n, self.block * self.batch), np.int64)

    def start_epoch(self) -> None:
        self.sampler.next_epoch()

    def advance(self, start: int, stop: int, steps: Array) -> None:
        rows = self.rows[: stop - start]
        threads_worth_waking = int(len(rows) * self.row_work) // _WAKING_WORK
        threads = max(1, min(self.pool.threads, self.shares, threads_worth_waking))
        self.sampler.fill(start, rows, self.pool)
        kernel = partial(
            batches.take_turns, self.X, self.targets, rows, steps, self.rule, self.iterate
        )
        count = len(steps) * (self.shares + self.iterate.ranges)
        take_turns(self.pool, kernel, count, self.turns_a_call, threads)
        self.taken += len(steps)

    def point(self) -> Array:
        if self.rule.average and self.taken:
            return self.iterate.total / self.taken
        return self.iterate.theta.copy()
