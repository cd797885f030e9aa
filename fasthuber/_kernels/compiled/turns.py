"""Share tasks among threads inside a kernel, by atomic counters, so that none has to be woken.

A task is called a turn. Work comes in rounds of two phases, each phase has a fixed number of turns,
and all turns are numbered in order. Any thread may take the next turn once all turns of earlier
phases are done. A waiting thread holds no turn, so it may leave or come late, and one thread alone
can do everything.
"""

from ..arrays import Array
from .intrinsics import add_shared, read_shared, swap_shared
from .jit import helper

# `counts[NEXT]` is the next turn to claim, and `counts[DONE]` the number that are finished. The
# array has `COUNTERS` places, so that each of the two has a cache line to itself.
NEXT, DONE, COUNTERS = 8, 24, 32
OVER = -1  # `claim` returns this when no turn is left.
# This many tries take about 0.1 ms. Longer waits would hurt where threads outnumber cores.
_MOST_TRIES = 1 << 15


@helper
def claim(counts: Array, first: int, second: int, stop: int) -> int:
    """Claim the next turn below `stop` and return its number, or `OVER` if none is left.

    The two phases have `first` and `second` turns. After a long wait the result is `OVER − k`,
    which asks the caller to come back when `k` turns are done.
    """
    needed = 0
    for _ in range(_MOST_TRIES):
        turn = read_shared(counts, NEXT)
        if turn >= stop:
            return OVER
        place = turn % (first + second)
        # All turns of earlier rounds must be done, and in the second phase those of the first too.
        needed = turn - place + first * (place >= first)
        if read_shared(counts, DONE) >= needed and swap_shared(counts, NEXT, turn, turn + 1):
            return turn
    return OVER - max(needed, 1)


@helper
def finish(counts: Array) -> None:
    """End a turn. All that it wrote is seen by whoever claims one of a later phase."""
    add_shared(counts, DONE, 1)
