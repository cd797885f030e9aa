"""Find a weighted quantile of values in the cache, by Hoare's selection without branches."""

from ..arrays import TIE, Array
from .jit import at, routine

# The quantile usually lies within this relative distance of its guess, and few other values do.
_NEAR_GUESS = 0.06


@routine
def weighted_quantile(
    values: Array, weights: Array, share: float, guess: float, kept: Array
) -> float:
    """Return the value at which the running weight reaches `share`. The weights sum to 1.

    Where it equals `share` to within `TIE`, the result is half-way to the next value. `guess` is
    the first pivot, and `kept` is scratch space: two vectors as long as `values`.
    """
    candidates, candidate_weights, count = values, weights, len(values)
    low, high = guess - _NEAR_GUESS * abs(guess), guess + _NEAR_GUESS * abs(guess)
    # If the quantile is near the guess, only the values near the guess remain candidates.
    # `below` is the weight of the values that have been ruled out as too low.
    pivot, below, reached = guess, 0.0, 0.0
    for i in range(count):
        below += weights[i] if values[i] < low else 0.0
        reached += weights[i] if values[i] <= high else 0.0
    if below < share - TIE <= reached:
        candidates, candidate_weights, count = kept[0], kept[1], 0
        for i in range(len(values)):
            candidates[at(count)], candidate_weights[at(count)] = values[i], weights[i]
            count += (low <= values[i]) & (values[i] <= high)
    else:
        below = 0.0
    # Each round keeps the candidates on the quantile's side of the pivot. Every value is written,
    # but the count rises only for those that stay, which avoids a branch.
    while count:
        less = equal = 0.0
        for i in range(count):
            less += candidate_weights[i] if candidates[i] < pivot else 0.0
            equal += candidate_weights[i] if candidates[i] == pivot else 0.0
        side = -1.0  # -1 keeps the values below the pivot, and 1 those above it
        if below + less < share - TIE:
            side, below = 1.0, below + less + equal
            if below >= share - TIE:
                break
        remaining = 0
        for i in range(count):
            value = candidates[i]
            kept[0, at(remaining)], kept[1, at(remaining)] = value, candidate_weights[i]
            remaining += side * value > side * pivot
        candidates, candidate_weights, count = kept[0], kept[1], remaining
        pivot = candidates[at(remaining // 2)] if remaining else pivot
    if below > share + TIE:
        return pivot
    # This is a tie, so find the next value that has weight. 1e308 stands for none.
    following = 1e308
    for i in range(len(values)):
        following = min(following, values[i] if (values[i] > pivot) & (weights[i] > 0) else 1e308)
    return 0.5 * (pivot + following)
