"""The search for a threshold that equals what its own fit asks for. See docs/derivations.md.

The shortfall `wanted − delta` is known only as well as the fit has converged. While the fit's
error could explain it, the rule is simply applied after every step, as long as that makes quick
progress. Otherwise each threshold is held until its fit can be trusted, and the next comes from a
bracketed secant. The search starts high: where most targets tie, 0 is a fixed point too, and the
wrong one.
"""

from math import inf
from typing import NamedTuple

# A fit is trusted once the error of its residuals is below this share of the shortfall.
_TRUSTED_ERROR = 0.3
_QUICK = 0.5  # A step that leaves more than this share of the shortfall is slow.
_SLOW_STEPS = 3  # After this many slow steps, only trusted fits move the threshold.
# Until a fit is trusted, one step may divide the threshold by 3 or multiply it by 8. A threshold
# that is too low costs more than one that is too high.
_FALL, _RISE = 3.0, 8.0
_MOST_DAMPING = 3.0  # After an overshoot, the next change is divided by at most this.
# A secant step may go at most these factors below and above the rule's own threshold.
_LEAP_DOWN, _LEAP_UP = 30.0, 4.0
# A shortfall below this share of the threshold gives a slope that is mostly the median's noise.
_NOISE = 3e-3
# A slope is clipped to this range before it is kept for the next penalty.
_STEEPEST, _FLATTEST = -5.0, -0.4
# A bracket narrower than this share of the shortfall rests on a misleading observation.
_SHUT_BRACKET = 0.1
# So does one narrower than this multiple, if the shortfall falls only slowly.
_CREEPING_BRACKET = 3.0
_NEAR = 2.0  # Within this factor of the threshold, a slope from an earlier penalty still holds.


class Observation(NamedTuple):
    delta: float
    shortfall: float


class Search(NamedTuple):
    """What the search knows so far, and the threshold that it has chosen."""

    delta: float
    slope: float = -1.0  # the slope of the shortfall in the threshold; it carries over along a path
    last: Observation | None = None
    trusted: Observation | None = None
    low: float = 0.0
    high: float = inf
    patience: int = _SLOW_STEPS

    def restarted(self, delta: float) -> "Search":
        return Search(delta, self.slope)

    def after(self, wanted: float, error: float) -> "Search":
        """The fit at `delta` was `error` above its optimum, and asked for `wanted`."""
        delta, now = self.delta, Observation(self.delta, wanted - self.delta)
        before = abs(self.last.shortfall) if self.last else inf
        slow = abs(now.shortfall) > _QUICK * before or wanted < delta / _FALL
        seen = self._replace(last=now, patience=self.patience - 1 if slow else self.patience)
        size = _TRUSTED_ERROR * abs(now.shortfall)
        if 2 * error <= size * min(size, _TRUSTED_ERROR * delta):
            return self._secant(now, seen)
        return seen if seen.patience < 0 else seen._replace(delta=self._damped(now), trusted=None)

    def _damped(self, now: Observation) -> float:
        """The rule's own threshold, or less of a change if the last one overshot."""
        last, change = self.last, now.shortfall
        if last and last.shortfall * change < 0 and last.delta != now.delta:
            steepness = (last.shortfall - change) / (now.delta - last.delta)
            change /= min(max(steepness, 1.0), _MOST_DAMPING)
        return min(max(now.delta + change, now.delta / _FALL), _RISE * now.delta)

    def _bracket(self, now: Observation) -> tuple[float, float]:
        delta, shortfall = now
        low, high = (delta, self.high) if shortfall > 0 else (self.low, delta)
        before = self.last.shortfall if self.last and self.trusted else 0.0
        creeping = before and _TRUSTED_ERROR < shortfall / before < 1
        if high - low < (_CREEPING_BRACKET if creeping else _SHUT_BRACKET) * abs(shortfall):
            return (delta, inf) if shortfall > 0 else (0.0, delta)
        return low, high

    def _secant(self, now: Observation, seen: "Search") -> "Search":
        (delta, shortfall), (low, high), kept = now, self._bracket(now), self.slope
        new = wanted = delta + shortfall
        if self.trusted and self.trusted.delta != delta:
            slope = (shortfall - self.trusted.shortfall) / (delta - self.trusted.delta)
            new = delta - shortfall / slope if slope < 0 else delta + _LEAP_DOWN * shortfall
            new = min(max(new, min(wanted, delta) / _LEAP_DOWN), _LEAP_UP * max(wanted, delta))
            if abs(self.trusted.shortfall) > _NOISE * delta:
                kept = min(max(slope, _STEEPEST), _FLATTEST)
        elif delta / _NEAR < wanted < _NEAR * delta:
            new = delta - shortfall / self.slope
        if not low < new < high:
            new = (low * high) ** 0.5 if low and high < inf else wanted
        return seen._replace(delta=new, slope=kept, trusted=now, low=low, high=high)
