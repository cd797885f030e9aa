"""Threads that share work inside a kernel, where a hand-over takes nanoseconds and not a wake-up.

Work comes in rounds of two phases, and a phase in turns, all numbered in order. Any thread may
take the next turn once all turns of earlier phases are done. A waiting thread holds no turn, so it
may leave or come late, and one thread alone can do everything.
"""

from ..arrays import Array
from .intrinsics import add_shared, read_shared, swap_shared
from .jit import helper

# The two counters lie at these places among this many, so that each has a cache line to itself.
NEXT, DONE, COUNTERS = 8, 24, 32
OVER = -1
# This many tries take about 0.1 ms. Longer waits would hurt where threads outnumber cores.
_MOST_TRIES = 1 << 15


@helper
def claim(counts: Array, first: int, second: int, stop: int) -> int:
    """A turn below `stop`, where the phases have `first` and `second` turns, or else `OVER`.

    After a long wait it returns `OVER − k` instead: come back when `k` turns are done.
    """
    needed = 0
    for _ in range(_MOST_TRIES):
        turn = read_shared(counts, NEXT)
        if turn >= stop:
            return OVER
        place = turn % (first + second)
        needed = turn - place + first * (place >= first)
        if read_shared(counts, DONE) >= needed and swap_shared(counts, NEXT, turn, turn + 1):
            return turn
    return OVER - max(needed, 1)


@helper
def finish(counts: Array) -> None:
    """End a turn. All that it wrote is seen by whoever claims one of a later phase."""
    add_shared(counts, DONE, 1)
