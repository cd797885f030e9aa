"""Rows that are alone in a level, found recursively, in time linear in the rows."""

from .jit import Array, kernel


@kernel
def peel(codes: Array, counts: Array, sums: Array, queue: Array, found: Array) -> int:
    """Write each such row and its level into a line of `found`, and return their number.

    `counts` and `sums` hold, for each level, how many rows have it and the sum of their numbers.
    So where one row is left, the sum names it. `queue` is scratch, as long as those.
    """
    waiting = taken = 0
    for level in range(len(counts)):
        queue[waiting] = level
        waiting += counts[level] == 1
    while waiting:
        waiting -= 1
        level = queue[waiting]
        if counts[level] == 1:
            row = sums[level]
            found[taken, 0], found[taken, 1] = row, level
            taken += 1
            for other in codes[row]:
                counts[other] -= 1
                sums[other] -= row
                queue[waiting] = other
                waiting += counts[other] == 1
    return taken


@kernel
def fit_exactly(codes: Array, levels: Array, rests: Array, w: Array) -> None:
    """Set `w[levels[i]]` so that row `i`'s levels add up to `rests[i]`, last row first."""
    for i in range(len(levels) - 1, -1, -1):
        rest = rests[i] + w[levels[i]]
        for level in codes[i]:
            rest -= w[level]
        w[levels[i]] = rest
