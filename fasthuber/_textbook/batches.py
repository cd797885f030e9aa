"""SGD on batches so large that threads can share their rows."""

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

# Work is counted in stored values, with `ROW_COST` more for each row. This much hides the cache
# misses at the start of a share.
_SHARE_WORK = 1 << 15
_WAKING_WORK = 1 << 18  # This much work pays for waking a thread.
_CALL_WORK = 1 << 25  # A kernel call does this much work, which takes about 0.1 s.

# The gradients of all shares hold at most this many numbers, unless there are at most 8 shares.
_MOST_SUMS = 1 << 21


_NAP_SECONDS = 1e-4  # It takes about as long to wake a thread.


def take_turns(
    pool: Pool, kernel: Callable[[Array, int], int], count: int, at_once: int, threads: int
) -> None:
    """Have `kernel(counts, stop)` do `count` turns, as `_kernels/compiled/turns.py` describes."""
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
    """Into how many shares to cut a batch: a power of two, whatever the thread count.

    Each costs O(d) a step, which must not outgrow the work on its rows.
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
    """SGD by calls of `batches.take_turns`. Where a call ends has no effect on the result."""

    def __init__(
        self, objective: Objective, sampler: Sampler, targets: Array, rule: Rule, theta: Array
    ) -> None:
        self.objective, self.sampler, self.targets, self.rule = objective, sampler, targets, rule
        X, self.pool = objective.X, objective.pool
        self.X, self.n, self.batch, self.taken = X.rows, X.n, rule.batch, 0
        self.shares, self.row_work = count_shares(X, rule.batch), _row_work(X)
        share = int(rule.batch * self.row_work) // self.shares
        ranges = min(self.shares, 2 * self.shares * X.d // _SHARE_WORK + 1)
        sums = np.zeros((self.shares, X.d + 1 + batches.PADDING))
        total = np.zeros(X.d + 1 if rule.average else 0)
        self.now = batches.Shared(theta, total, sums, ranges)
        at_once = min(self.pool.threads, self.shares) * max(1, _CALL_WORK // share)  # shares a call
        self.block = max(1, at_once // self.shares)
        self.turns_a_call = at_once + self.block * ranges
        self.rows = np.empty(min(self.n, self.block * self.batch), np.int64)

    def start_epoch(self) -> None:
        self.sampler.next_epoch()

    def advance(self, start: int, stop: int, steps: Array) -> None:
        rows = self.rows[: stop - start]
        worth = int(len(rows) * self.row_work) // _WAKING_WORK
        threads = max(1, min(self.pool.threads, self.shares, worth))
        self.sampler.fill(start, rows, self.pool)
        kernel = partial(batches.take_turns, self.X, self.targets, rows, steps, self.rule, self.now)
        count = len(steps) * (self.shares + self.now.ranges)
        take_turns(self.pool, kernel, count, self.turns_a_call, threads)
        self.taken += len(steps)

    def point(self) -> Array:
        if self.rule.average and self.taken:
            return self.now.total / self.taken
        return self.now.theta.copy()
