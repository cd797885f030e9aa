"""A whole Huber fit in one call, for rows that fit in the cache.

Each step is Newton's in the coefficients and the threshold together. With the inliers held fixed,
the residuals after a step are linear in the threshold, and a secant finds the threshold that they
ask for. A line search on slopes guards the step. docs/derivations.md has the proof of convergence.
What can't be proved here, such as collinear columns or an exact fit, is left to `Newton`.
"""

import numpy as np
from scipy.linalg import lapack

from ..arrays import Array, dot, weighted_median
from ..elementwise import clip
from ..operands import SmallFit, SmallOptions

COLLAPSE = 1e-6  # A threshold that falls to this share of the first may be on its way to 0.
SECANT_REACH = (
    3.0  # The secant may differ by this factor from the threshold that the rule asks for.
)
UNDAMPED_STEPS = 10  # After these, most changes of the threshold are halved, which ends cycles.
SLOPE_LEFT = 0.3  # A line search ends when this share of its first slope is left.
TRIALS = 30  # A line search makes at most this many; it nearly always needs 2 or 3.
WEAK_PIVOT = 1e-8  # A pivot below this share of its column's square has lost half of its digits.
SPARE_CURVATURE = 0.3  # A column with a weak pivot is given this share of its mean square instead.


@np.errstate(all="ignore")
def fit_small(columns: Array, y: Array, s: Array, options: SmallOptions, theta: Array) -> SmallFit:
    """Improve `theta`. `columns` is `A.T`, about a centre, and the weights `s` sum to 1."""
    r, delta = theta @ columns - y, options.delta
    ridge = np.append(np.full(len(theta) - 1, options.ridge), 0.0)
    roots, spare_pivots = np.sqrt(s), SPARE_CURVATURE * (np.square(columns) @ s)
    for step in range(options.max_steps + 1):
        psi = clip(r, -delta, delta)
        inliers, weighted_psi = psi == r, s * psi
        weighted = columns * (roots * inliers)
        gram, gradient = weighted @ weighted.T, columns @ weighted_psi
        found = SmallFit(theta, delta, step, np.inf, False, r, gradient, gram)
        if not delta > COLLAPSE * options.delta:
            break
        factor, has_weak_pivot = _factorise(gram, ridge, spare_pivots)
        descent = -gradient - ridge * theta
        move = lapack.dpotrs(factor, descent)[0]
        after = r + move @ columns
        found = found._replace(gap=float(descent @ move) / 2)
        if found.gap <= options.tol * dot(weighted_psi, psi) / 4 and _settled(delta, r, s, options):
            if has_weak_pivot:
                break
            if not (inliers & (s > 0) & (np.abs(after) > delta)).any():
                return found._replace(proved=True)
        if options.ratio:
            outliers_pull = columns @ (weighted_psi * ~inliers)
            move_per_delta = lapack.dpotrs(factor, -outliers_pull / delta)[0]
            change = _threshold_change(delta, after, move_per_delta @ columns, s, options.ratio)
            if step >= UNDAMPED_STEPS and step % 3 != 2:
                change /= 2
            move, delta = move + change * move_per_delta, delta + change
        q = move @ columns
        t = _step_length(delta, s, r, q, ridge * theta @ move, ridge * move @ move)
        theta, r = theta + t * move, r + t * q
    return found


def _factorise(gram: Array, ridge: Array, spare_pivots: Array) -> tuple[Array, bool]:
    """Cholesky's factor, and whether a pivot had to be replaced. Constant columns get 1."""
    matrix, replaced = gram + np.diag(ridge + (spare_pivots == 0)), False
    for _ in range(len(gram) + 1):
        factor, failed_at = lapack.dpotrf(matrix)
        weak = ~(factor.diagonal() ** 2 > WEAK_PIVOT * gram.diagonal())
        if failed_at:
            weak[failed_at - 1] = True
        if not weak.any():
            break
        first, replaced = weak.argmax(), True
        matrix[first, first] += spare_pivots[first]
    return factor, replaced


def _settled(delta: float, r: Array, s: Array, options: SmallOptions) -> bool:
    if not options.ratio:
        return True
    wanted = options.ratio * weighted_median(np.abs(r), s)
    return abs(delta - wanted) <= options.threshold_rtol * delta


def _threshold_change(delta: float, r: Array, r_per_delta: Array, s: Array, ratio: float) -> float:
    """A secant step towards the threshold that the residuals `r + change · r_per_delta` ask for."""
    wanted = ratio * weighted_median(np.abs(r), s)
    shortfall = wanted - delta
    next_shortfall = ratio * weighted_median(np.abs(r + shortfall * r_per_delta), s) - wanted
    change = shortfall
    if shortfall * (shortfall - next_shortfall) > 0:
        change = shortfall * shortfall / (shortfall - next_shortfall)
    return min(max(delta + change, wanted / SECANT_REACH), wanted * SECANT_REACH) - delta


def _step_length(delta: float, s: Array, r: Array, q: Array, slope: float, second: float) -> float:
    """Where the slope has mostly gone. The penalty adds `slope + t · second` to the loss's."""
    weighted_q = s * q

    def slope_at(t: float) -> float:
        return slope + t * second + dot(weighted_q, clip(r + t * q, -delta, delta))

    first = slope_at(0.0)
    if not first < 0:
        return 0.0
    low, high, at_low, at_high, t = 0.0, 0.0, first, 0.0, 1.0
    for _ in range(TRIALS - 1):
        now = slope_at(t)
        if abs(now) <= -SLOPE_LEFT * first:
            return t
        if now < 0:
            low, at_low = t, now
        else:
            high, at_high = t, now
        share = min(max(at_low / (at_low - at_high), 0.1), 0.9)  # safeguarded false position
        t = low + share * (high - low) if high else 3.0 * t
    return low
