"""A weighted quantile of values in the cache, by Hoare's selection without branches."""

from ..arrays import TIE, Array
from .jit import at, routine

# The quantile usually lies within this share of its guess, and few other values do.
_NEAR_GUESS = 0.06


@routine
def weighted_quantile(
    values: Array, weights: Array, share: float, guess: float, kept: Array
) -> float:
    """The weights sum to 1. `guess` is the first pivot, and `kept` is two rows of scratch."""
    source, shares, count = values, weights, len(values)
    low, high = guess - _NEAR_GUESS * abs(guess), guess + _NEAR_GUESS * abs(guess)
    pivot, below, reached = guess, 0.0, 0.0
    for i in range(count):
        below += weights[i] if values[i] < low else 0.0
        reached += weights[i] if values[i] <= high else 0.0
    if below < share - TIE <= reached:
        source, shares, count = kept[0], kept[1], 0
        for i in range(len(values)):
            source[at(count)], shares[at(count)] = values[i], weights[i]
            count += (low <= values[i]) & (values[i] <= high)
    else:
        below = 0.0
    while count:
        less = equal = 0.0
        for i in range(count):
            less += shares[i] if source[i] < pivot else 0.0
            equal += shares[i] if source[i] == pivot else 0.0
        side = -1.0
        if below + less < share - TIE:
            side, below = 1.0, below + less + equal
            if below >= share - TIE:
                break
        left = 0
        for i in range(count):
            value = source[i]
            kept[0, at(left)], kept[1, at(left)] = value, shares[i]
            left += side * value > side * pivot
        source, shares, count = kept[0], kept[1], left
        pivot = source[at(left // 2)] if left else pivot
    if below > share + TIE:
        return pivot
    following = 1e308
    for i in range(len(values)):
        following = min(following, values[i] if (values[i] > pivot) & (weights[i] > 0) else 1e308)
    return 0.5 * (pivot + following)
