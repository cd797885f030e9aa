"""The threshold: given, or the fixed point of a rule on the fit's own residuals."""

from math import inf

from .._kernels.jit import Array
from .penalty import Penalty
from .problem import MAD_TO_SD, Probe, Problem


class Threshold:
    """A given threshold."""

    def __init__(self, delta: float) -> None:
        self.delta = delta
        self.mismatch = 0.0  # from what the rule asked for at the last look, as a share
        self.at_floor = False

    @property
    def guess(self) -> float | None:
        """The median absolute residual to expect, if the rule needs that median."""
        return None

    def penalty(self, given: Penalty) -> Penalty:
        return given

    def begin(self, problem: Problem, theta: Array) -> None:
        """Prepare for a fit from `theta`."""

    def look(self, problem: Problem, probe: Probe, theta: Array, rtol: float) -> None:
        """Apply the rule to the latest probe."""

    def adopt(self) -> None:
        """Take what the rule asked for as it is."""

    def move(self, error: float) -> None:
        """Choose the next threshold. The fit looked at was `error` above its optimum."""


class MedianThreshold(Threshold):
    """`epsilon` times the median absolute residual over 0.67449. A `delta` of 0 is none yet.

    The rule is applied after every step while that makes quick progress. Otherwise each threshold
    is held until its fit is good enough to trust, and the next comes from a bracketed secant.
    The search starts high: where most targets tie, 0 is a fixed point too, and the wrong one.
    """

    def __init__(self, epsilon: float, delta: float = 0.0) -> None:
        super().__init__(delta)
        self.epsilon = epsilon
        self._slope = -1.0  # of the shortfall in the threshold; it carries over along a path

    @property
    def guess(self) -> float | None:
        return self.delta / self.epsilon * MAD_TO_SD

    def begin(self, problem: Problem, theta: Array) -> None:
        if not self.delta or self.at_floor:
            size = max(problem.spread, 0.0 if problem.fit_intercept else abs(problem.level))
            self.delta = problem.floored(self.epsilon * size / MAD_TO_SD, theta)
        self.mismatch = inf
        self._last = self.delta, inf  # a threshold and its shortfall
        self._trusted: tuple[float, float] | None = None  # the same, of a good fit
        self._low, self._high = 0.0, inf
        self._patience = 3

    def _rule(self, problem: Problem, probe: Probe, rtol: float) -> float:
        return self.epsilon * problem.scale(probe, rtol)

    def look(self, problem: Problem, probe: Probe, theta: Array, rtol: float) -> None:
        wanted = self._rule(problem, probe, max(rtol, min(self.mismatch, 1.0) / 50))
        if rtol < self.mismatch / 50 and abs(wanted / self.delta - 1) < self.mismatch / 10:
            wanted = self._rule(problem, probe, rtol)
        self._wanted = problem.floored(wanted, theta)
        self._floor = lambda delta: problem.floored(delta, theta)
        self.at_floor = self._wanted > wanted
        self.mismatch = abs(self.delta / self._wanted - 1)
        if self.at_floor and self.mismatch < 0.01:
            self.mismatch = 0.0

    def adopt(self) -> None:
        self.delta = self._wanted

    def move(self, error: float) -> None:
        delta, wanted = self.delta, self._wanted
        short, (last, last_short) = wanted - delta, self._last
        slow = abs(short) > 0.5 * abs(last_short) or wanted < delta / 3
        self._last = delta, short
        size = 0.3 * abs(short)
        if 2 * error > size * min(size, 0.3 * delta):  # the fit's error could explain the shortfall
            self._patience -= slow
            if self._patience >= 0:
                if -inf < short * last_short < 0 and delta != last:  # it overshot: damp the swing
                    wanted = delta + short / min(max((last_short - short) / (delta - last), 1), 3)
                self.delta, self._trusted = min(max(wanted, delta / 3), 8 * delta), None
            return
        self._low, self._high = (delta, self._high) if short > 0 else (self._low, delta)
        creeping = self._trusted and last_short and 0.3 < short / last_short < 1
        if self._high - self._low < (3 if creeping else 0.1) * abs(short):  # an earlier look misled
            self._low, self._high = (delta, inf) if short > 0 else (0.0, delta)
        if self._trusted and self._trusted[0] != delta:
            slope = (short - self._trusted[1]) / (delta - self._trusted[0])
            leap = delta - short / slope if slope < 0 else delta + 30 * short
            wanted = min(max(leap, min(wanted, delta) / 30), 4 * max(wanted, delta))
            if abs(self._trusted[1]) > 3e-3 * delta:  # well above the median's own noise
                self._slope = min(max(slope, -5.0), -0.4)
        elif delta / 2 < wanted < 2 * delta:
            wanted = delta - short / self._slope
        if not self._low < wanted < self._high:
            inside = self._low and self._high < inf
            wanted = (self._low * self._high) ** 0.5 if inside else self._wanted
        self._patience -= slow
        self.delta, self._trusted = self._floor(wanted), (delta, short)


class JointThreshold(MedianThreshold):
    """scikit-learn's rule: the scale `delta / epsilon` minimises the objective jointly.

    At that scale the mean of ψ² is its square, and the penalty is multiplied by it.
    """

    @property
    def guess(self) -> float | None:
        return None

    def penalty(self, given: Penalty) -> Penalty:
        return given._replace(l2=given.l2 * self.delta / self.epsilon)

    def _rule(self, problem: Problem, probe: Probe, rtol: float) -> float:
        return self.epsilon * probe.squares**0.5
