"""Search for a threshold `delta` that equals the one that its own fit asks for, `wanted`.

The shortfall `wanted − delta` is known only as well as the fit has converged. While the fit's error
could explain it, the threshold is simply set to `wanted` after every step, as long as that makes
quick progress. Otherwise each threshold is held until its fit can be trusted, and the next comes
from a bracketed secant. The search starts high: where most targets tie, 0 is a fixed point too, and
the wrong one. docs/derivations.md has the reasoning.
"""

from math import inf
from typing import NamedTuple

# A fit is trusted once the error of its residuals is below this share of the shortfall.
_TRUSTED_ERROR = 0.3
_QUICK_SHARE = 0.5  # A step that leaves more than this share of the shortfall is slow.
# After more than this many slow steps, only trusted fits move the threshold.
_SLOW_STEPS = 3
# Until a fit is trusted, one step may divide the threshold by 3 or multiply it by 8. A threshold
# that is too low costs more than one that is too high.
_MOST_FALL, _MOST_RISE = 3.0, 8.0
_MOST_DAMPING = 3.0  # After an overshoot, the next change is divided by at most this.
# A secant step may go at most these factors below and above the rule's own threshold.
_LEAP_DOWN, _LEAP_UP = 30.0, 4.0
# A shortfall below this share of the threshold gives a slope that is mostly the median's noise.
_NOISY_SHORTFALL = 3e-3
# The shortfall's slope in the threshold is clipped to this range before it is kept for the next
# penalty of a path. A slope of -1 means that `wanted` doesn't depend on the threshold.
_STEEPEST, _FLATTEST = -5.0, -0.4
# A bracket narrower than this share of the shortfall rests on a misleading observation.
_SHUT_BRACKET = 0.1
# If the shortfall falls only slowly, a bracket narrower than this many shortfalls is dropped too.
_CREEPING_BRACKET = 3.0
# A secant steeper than this comes from one huge shortfall, at a threshold that is far too low. Its
# steps would creep along the bracket's other end, so the bracket is bisected instead.
_STEEPEST_SECANT = -30.0
_NEAR = 2.0  # Within this factor of the threshold, a slope from an earlier penalty still holds.


class Observation(NamedTuple):
    delta: float
    shortfall: float


class Search(NamedTuple):
    """What the search knows so far, and the threshold that it has chosen."""

    delta: float
    slope: float = -1.0  # the slope of the shortfall in the threshold; it carries over along a path
    last: Observation | None = None
    trusted: Observation | None = None  # the latest trusted one, until an untrusted step is taken
    low: float = 0.0  # The solution is taken to lie between `low` and `high`.
    high: float = inf
    patience: int = _SLOW_STEPS  # the slow steps that are still allowed

    def restarted(self, delta: float) -> "Search":
        return Search(delta, self.slope)

    def after(self, wanted: float, error: float) -> "Search":
        """Choose the next threshold, after a fit at `delta` that asked for `wanted`.

        `error` is how far that fit's objective was above its minimum, so its residuals are off by
        about `√(2 · error)`.
        """
        delta = self.delta
        current = Observation(delta, wanted - delta)
        last_shortfall = abs(self.last.shortfall) if self.last else inf
        slow = abs(current.shortfall) > _QUICK_SHARE * last_shortfall or wanted < delta / _MOST_FALL
        seen = self._replace(last=current, patience=self.patience - 1 if slow else self.patience)
        allowed_error = _TRUSTED_ERROR * abs(current.shortfall)
        if 2 * error <= allowed_error * min(allowed_error, _TRUSTED_ERROR * delta):
            return self._secant(current, seen)
        return (
            seen if seen.patience < 0 else seen._replace(delta=self._damped(current), trusted=None)
        )

    def _damped(self, current: Observation) -> float:
        """Return the threshold that was asked for, or a smaller change after an overshoot."""
        last, change = self.last, current.shortfall
        if last and last.shortfall * change < 0 and last.delta != current.delta:
            steepness = (last.shortfall - change) / (current.delta - last.delta)
            change /= min(max(steepness, 1.0), _MOST_DAMPING)
        return min(
            max(current.delta + change, current.delta / _MOST_FALL), _MOST_RISE * current.delta
        )

    def _bracket(self, current: Observation) -> tuple[float, float]:
        """Narrow the bracket by a trusted observation, or reopen it if it has shut too early."""
        delta, shortfall = current
        low, high = (delta, self.high) if shortfall > 0 else (self.low, delta)
        last_shortfall = self.last.shortfall if self.last and self.trusted else 0.0
        creeping = last_shortfall and _TRUSTED_ERROR < shortfall / last_shortfall < 1
        # A threshold that is far too low has a huge shortfall, though the bracket may be right.
        size = min(abs(shortfall), delta)
        if high - low < (_CREEPING_BRACKET if creeping else _SHUT_BRACKET) * size:
            return (delta, inf) if shortfall > 0 else (0.0, delta)
        return low, high

    def _secant(self, current: Observation, seen: "Search") -> "Search":
        """Take a secant step through the last two trusted observations, within the bracket."""
        delta, shortfall = current
        low, high = self._bracket(current)
        slope = kept_slope = self.slope
        new_delta = wanted = delta + shortfall
        if self.trusted and self.trusted.delta != delta:
            slope = (shortfall - self.trusted.shortfall) / (delta - self.trusted.delta)
            # The shortfall should fall as the threshold rises. If it doesn't, the secant points the
            # wrong way, so take a long step in the shortfall's own direction.
            new_delta = delta - shortfall / slope if slope < 0 else delta + _LEAP_DOWN * shortfall
            new_delta = min(
                max(new_delta, min(wanted, delta) / _LEAP_DOWN), _LEAP_UP * max(wanted, delta)
            )
            if abs(self.trusted.shortfall) > _NOISY_SHORTFALL * delta:
                kept_slope = min(max(slope, _STEEPEST), _FLATTEST)
        elif delta / _NEAR < wanted < _NEAR * delta:
            new_delta = delta - shortfall / self.slope
        # Where that step is of no use, bisect the bracket on a logarithmic scale.
        is_bracketed = low > 0 and high < inf
        if not low < new_delta < high or (is_bracketed and slope < _STEEPEST_SECANT):
            new_delta = (low * high) ** 0.5 if is_bracketed else wanted
        return seen._replace(delta=new_delta, slope=kept_slope, trusted=current, low=low, high=high)
