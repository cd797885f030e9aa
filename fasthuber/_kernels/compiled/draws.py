"""Draw random rows. Draw `k` depends only on the seed and `k`, whichever thread computes it.

The random bits are SplitMix64's (Steele, Lea and Flood, 2014). Their 128-bit product with `n` gives
a uniform index below `n` in its upper word, and a uniform fraction in its lower one.

Weighted draws use an alias table (Walker, 1977). A draw picks a slot uniformly, and then either
keeps the row of that number or takes the slot's alias, another row. A slot is one 64-bit word, so a
draw misses the cache once: the low `bits` bits hold the alias, and the rest the chance to keep.

Arithmetic on a `uint` wraps around.
"""

import math

import numpy as np

from ..arrays import Array
from .intrinsics import multiply_high, prefetch
from .jit import helper, kernel, signed, uint

_DRAWS_AHEAD = 32  # Prefetching this many draws ahead covers the wait for memory.
# Resampling writes this many copies of a row at once. Few rows are drawn over 8 times in an epoch.
_UNROLLED = 8
_FRACTION_BITS = 52  # A float64 chance has no more bits than this.


@helper
def _random(seed: int, k: int) -> np.uint64:
    z = uint(seed) + uint(k) * uint(0x9E3779B97F4A7C15)
    z = (z ^ (z >> uint(30))) * uint(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint(27))) * uint(0x94D049BB133111EB)
    return z ^ (z >> uint(31))


@helper
def _slot(chance: float, alias: int, bits: int) -> np.uint64:
    """Pack a slot. The chance is rounded up, so that only a weight of zero is never drawn.

    A chance that would round up to 1 doesn't fit, and is stored one step lower.
    """
    chance_bits = min(64 - bits, _FRACTION_BITS)
    steps = 1 << chance_bits
    rounded = min(math.ceil(max(chance, 0.0) * steps), steps - 1)
    return (uint(rounded) << uint(64 - chance_bits)) | uint(alias)


@kernel
def fill_slots(
    shares: Array, full: float, bits: int, start: int, stop: int, donor: Array, table: Array
) -> None:
    """Build the slots `start:stop` of an alias table.

    `shares` holds the rows' weights, scaled to average 1. `full` is 1, or the largest share if
    rounding has left all below 1. `table` starts as `arange(n)`: each slot is its own alias.

    A slot whose share is below `full` is topped up to 1 by a donor, which becomes its alias. A
    donor that falls below 1 is topped up by the next. Between calls, `donor` carries the current
    donor, the share that it has left, and where the search for the next one goes on.
    """
    j, left, following = int(donor[0]), donor[1], int(donor[2])
    for i in range(start, stop):
        if shares[uint(i)] >= full:
            continue
        table[uint(i)] = _slot(shares[uint(i)], j, bits)
        left -= 1.0 - shares[uint(i)]
        while left < 1.0 and following < len(shares):
            if shares[uint(following)] >= full:
                table[uint(j)] = _slot(left, following, bits)
                j, left = following, shares[uint(following)] - (1.0 - left)
            following += 1
    donor[0], donor[1], donor[2] = j, left, following


@kernel
def draw_alias(table: Array, bits: int, seed: int, first: int, out: Array) -> None:
    """Fill `out` with weighted draws from an alias table, numbered from `first` on."""
    n, mask = uint(len(table)), uint((1 << bits) - 1)
    for k in range(len(out)):
        prefetch(table, signed(multiply_high(_random(seed, first + k + _DRAWS_AHEAD), n)))
        word = _random(seed, first + k)
        row = multiply_high(word, n)
        slot = table[row]
        # `keep` has all bits set or none, since a branch would mispredict.
        keep = uint(0) - uint(word * n < (slot & ~mask))
        out[k] = (row & keep) | (slot & mask & ~keep)


@kernel
def draw_uniform(n: int, seed: int, first: int, out: Array) -> None:
    for k in range(len(out)):
        out[k] = multiply_high(_random(seed, first + k), uint(n))


@kernel
def shuffle(order: Array, seed: int, first: int, start: int, stop: int) -> None:
    """Settle `order[start:stop]` by Fisher and Yates's swaps, with draws from `first + start`."""
    n = len(order)
    for k in range(start, stop):
        ahead = multiply_high(
            _random(seed, first + k + _DRAWS_AHEAD), uint(max(n - k - _DRAWS_AHEAD, 0))
        )
        prefetch(order, k + _DRAWS_AHEAD + signed(ahead))
        other = uint(k) + multiply_high(_random(seed, first + k), uint(n - k))
        order[uint(k)], order[other] = order[other], order[uint(k)]


@kernel
def first_offset(seed: int, k: int) -> float:
    """Return draw `k` as a float in [0, 1), at which systematic resampling can start."""
    return np.float64(_random(seed, k) >> uint(11)) * 2.0**-53


@kernel
def resample_runs(chances: Array, runs: Array, length: int, drawn: float, out: Array) -> float:
    """Continue systematic resampling (Kitagawa, 1996) over some runs of `length` consecutive rows.

    `runs` holds the numbers of those runs. Neighbouring rows stay together, since they are quicker
    to read. `out` has a place for each of the `n` rows.

    The running sum `drawn` starts an epoch at `first_offset`. Each row adds `n` times its chance to
    it, and is drawn once for each whole number that the sum passes. Return that sum.
    """
    n, place = len(out), min(signed(drawn), len(out))
    for k in range(len(runs)):
        following = runs[uint(min(k + 1, len(runs) - 1))] * length
        first = runs[k] * length
        for i in range(first, min(first + length, n)):
            prefetch(chances, following + i - first)
            drawn += chances[uint(i)] * n
            end = min(signed(drawn), n)
            # A fixed number of copies avoids a mispredicted exit. Later rows overwrite the extras.
            if end - place <= _UNROLLED <= n - place:
                for ahead in range(_UNROLLED):
                    out[uint(place + ahead)] = i
            else:
                for p in range(place, end):
                    out[uint(p)] = i
            place = end
    return drawn


@kernel
def shuffle_tiles(order: Array, tile: int, seed: int, first: int) -> None:
    """Shuffle each stretch of `tile` places within itself, with draws from `first` on."""
    for start in range(0, len(order), tile):
        for k in range(start + 1, min(start + tile, len(order))):
            other = uint(start) + multiply_high(_random(seed, first + k), uint(k - start + 1))
            order[uint(k)], order[other] = order[other], order[uint(k)]
