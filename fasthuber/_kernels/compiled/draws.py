"""Random rows. Draw `k` is a pure function of the seed and `k`, whoever computes it.

The bits are SplitMix64's (Steele, Lea and Flood, 2014). Their product with `n` gives a slot in
its upper word and a coin in its lower one.

An alias table (Walker, 1977) is one word a slot, so a draw misses the cache once: the low bits
hold the alias, and the others the chance of keeping the slot's own row.
"""

import math

import numpy as np

from ..arrays import Array
from .intrinsics import multiply_high, prefetch
from .jit import at, helper, kernel, signed

_DRAWS_AHEAD = 32  # Prefetching this many draws ahead covers the wait for memory.
_UNROLLED = 8  # Few rows are drawn more often than this in an epoch.


@helper
def _random(seed: int, k: int) -> np.uint64:
    z = at(seed) + at(k) * at(0x9E3779B97F4A7C15)
    z = (z ^ (z >> at(30))) * at(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> at(27))) * at(0x94D049BB133111EB)
    return z ^ (z >> at(31))


@helper
def _slot(chance: float, alias: int, bits: int) -> np.uint64:
    """Round the chance up, so that only a weight of zero is never drawn."""
    levels = 1 << min(64 - bits, 52)
    level = min(math.ceil(max(chance, 0.0) * levels), levels - 1)
    return (at(level) << at(max(bits, 12))) | at(alias)


@kernel
def fill_slots(
    shares: Array, full: float, bits: int, start: int, stop: int, donor: Array, table: Array
) -> None:
    """Top up the slots in `start:stop` whose share is below `full`, from the ones above.

    Shares average 1, and `table` starts as `arange(n)`: each slot its own alias. `donor` carries
    the giving slot, what it has left and the place of the search for the next one between calls.
    """
    j, left, following = int(donor[0]), donor[1], int(donor[2])
    for i in range(start, stop):
        if shares[at(i)] >= full:
            continue
        table[at(i)] = _slot(shares[at(i)], j, bits)
        left -= 1.0 - shares[at(i)]
        while left < 1.0 and following < len(shares):
            if shares[at(following)] >= full:
                table[at(j)] = _slot(left, following, bits)
                j, left = following, shares[at(following)] - (1.0 - left)
            following += 1
    donor[0], donor[1], donor[2] = j, left, following


@kernel
def draw_alias(table: Array, bits: int, seed: int, first: int, out: Array) -> None:
    n, mask = at(len(table)), at((1 << bits) - 1)
    for k in range(len(out)):
        prefetch(table, signed(multiply_high(_random(seed, first + k + _DRAWS_AHEAD), n)))
        word = _random(seed, first + k)
        own = multiply_high(word, n)
        slot = table[own]
        keep = at(0) - at(word * n < (slot & ~mask))  # All ones or none: a branch would mispredict.
        out[k] = (own & keep) | (slot & mask & ~keep)


@kernel
def draw_uniform(n: int, seed: int, first: int, out: Array) -> None:
    for k in range(len(out)):
        out[k] = multiply_high(_random(seed, first + k), at(n))


@kernel
def shuffle(order: Array, seed: int, first: int, start: int, stop: int) -> None:
    """Settle `order[start:stop]` by Fisher and Yates's swaps, with draws from `first + start`."""
    n = len(order)
    for k in range(start, stop):
        ahead = multiply_high(
            _random(seed, first + k + _DRAWS_AHEAD), at(max(n - k - _DRAWS_AHEAD, 0))
        )
        prefetch(order, k + _DRAWS_AHEAD + signed(ahead))
        other = at(k) + multiply_high(_random(seed, first + k), at(n - k))
        order[at(k)], order[other] = order[other], order[at(k)]


@kernel
def first_offset(seed: int, k: int) -> float:
    """Uniform in [0, 1)."""
    return np.float64(_random(seed, k) >> at(11)) * 2.0**-53


@kernel
def resample_runs(chances: Array, runs: Array, length: int, drawn: float, out: Array) -> float:
    """Systematic resampling (Kitagawa, 1996) of `len(out)` draws, over some runs of rows.

    A row is drawn each time that the running sum `drawn` passes a whole number. Returns that sum.
    """
    n, place = len(out), min(signed(drawn), len(out))
    for k in range(len(runs)):
        following = runs[at(min(k + 1, len(runs) - 1))] * length
        first = runs[k] * length
        for i in range(first, min(first + length, n)):
            prefetch(chances, following + i - first)
            drawn += chances[at(i)] * n
            end = min(signed(drawn), n)
            if end - place <= _UNROLLED <= n - place:  # A loop's exit would mispredict.
                for ahead in range(_UNROLLED):
                    out[at(place + ahead)] = i
            else:
                for p in range(place, end):
                    out[at(p)] = i
            place = end
    return drawn


@kernel
def shuffle_tiles(order: Array, tile: int, seed: int, first: int) -> None:
    """Shuffle each `tile` of neighbouring places, with draws from `first` on."""
    for start in range(0, len(order), tile):
        for k in range(start + 1, min(start + tile, len(order))):
            other = at(start) + multiply_high(_random(seed, first + k), at(k - start + 1))
            order[at(k)], order[other] = order[other], order[at(k)]
