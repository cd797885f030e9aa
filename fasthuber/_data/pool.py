"""Run tasks on threads.

A pool lives for one public call, so it is safe after `fork` and inside other pools.
"""

import numbers
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, Self, TypeVar

T = TypeVar("T")
# One thread may read this many items ahead while the others work on earlier ones.
_ITEMS_AHEAD = 12


class Pool:
    """Runs tasks on `n_jobs` threads, started on first need, and yields their results in order."""

    def __init__(self, n_jobs: int | None = 1, within: "Pool | None" = None) -> None:
        """`within` is the pool whose task uses this one, if any.

        Once `within` has closed, as on Ctrl-C, this pool's `map` raises `CancelledError`.
        """
        if n_jobs is not None:
            if isinstance(n_jobs, bool) or not isinstance(n_jobs, numbers.Integral):
                raise TypeError(f"n_jobs must be an integer or None, got {n_jobs!r}")
            if n_jobs == 0:
                raise ValueError("n_jobs must not be 0: give a count of threads, or -1 for all")
        self._n_jobs, self._within, self._closed = n_jobs, within, False
        self._executor: ThreadPoolExecutor | None = None

    @cached_property
    def threads(self) -> int:
        """The number of threads. An `n_jobs` of −1 means all cores, −2 all but one, and so on.

        None means all cores, up to the limit in `OMP_NUM_THREADS`.
        """
        if self._n_jobs is not None and self._n_jobs > 0:
            return self._n_jobs
        from joblib import cpu_count  # knows affinity masks and container quotas

        if self._n_jobs is not None:
            return max(1, cpu_count() + 1 + self._n_jobs)
        limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
        return min(cpu_count(), int(limit)) if limit.isdigit() and int(limit) else cpu_count()

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        if self._within and self._within._closed:
            raise CancelledError
        if len(items) < 2 or self.threads == 1:
            yield from map(function, items)
            return
        if len(items) > 2 * self.threads:
            yield from self.stream(function, items, 2 * self.threads)
            return
        # Give each thread one run of items, so that it wakes once, and do the first run here. That
        # saves a tenth of the time of a fit that has a few blocks.
        size = -(-len(items) // self.threads)
        runs = [map(function, items[k : k + size]) for k in range(0, len(items), size)]
        others: list[Future[list[T]]] = [self._started().submit(list, run) for run in runs[1:]]
        yield from runs[0]
        for future in others:
            yield from future.result()

    def stream(
        self, function: Callable[[Any], T], items: Iterable[Any], ahead: int = _ITEMS_AHEAD
    ) -> Iterator[T]:
        """Run `map`, but take only `ahead` items in advance: they or their results may be large.

        If taking an item fails, the results of the earlier ones still come first.
        """
        if self.threads == 1:
            yield from map(function, items)
            return
        pending: deque[Future[T]] = deque()
        source, failure = iter(items), None
        while True:
            try:
                item = next(source)
            except Exception as error:
                failure = None if isinstance(error, StopIteration) else error
                break
            pending.append(self._started().submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure

    def _started(self) -> ThreadPoolExecutor:
        self._executor = self._executor or ThreadPoolExecutor(self.threads, "fasthuber")
        return self._executor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
            self._executor = None
