"""A whole Huber fit in one call, for rows that fit in the cache.

Each step is Newton's in the coefficients and the threshold together. With the inliers held fixed,
the residuals after a step are linear in the threshold, and a secant finds the threshold that they
ask for. A line search on slopes guards the step. docs/derivations.md has the proof of convergence.
What can't be proved here, such as collinear columns or an exact fit, is left to `Newton`.
"""

import numpy as np
from scipy.linalg import lapack

from ..arrays import Array, dot, weighted_median
from ..operands import SmallFit, SmallOptions

COLLAPSE = 1e-6  # A threshold that falls to this share of the first may be on its way to 0.
# The secant may differ by this factor from the threshold that the rule asks for.
SECANT_REACH = 3.0
UNDAMPED_STEPS = 10  # After these, most changes of the threshold are halved, which ends cycles.
SLOPE_LEFT = 0.3  # A line search ends when this share of its first slope is left.
TRIALS = 30  # A line search makes at most this many; it nearly always needs 2 or 3.
WEAK_PIVOT = 1e-8  # A pivot below this share of its column's square has lost half of its digits.
SPARE_CURVATURE = 0.3  # A column with a weak pivot is given this share of its mean square instead.


@np.errstate(all="ignore")
def fit_small(columns: Array, y: Array, s: Array, options: SmallOptions, theta: Array) -> SmallFit:
    """Improve `theta`. `columns` is `A.T`, about a centre, and the weights `s` sum to 1."""
    r, delta, roots = theta @ columns - y, options.delta, np.sqrt(s)
    median_weights = None if (s == s[0]).all() else s
    ridge = np.full(len(theta), options.ridge)
    ridge[-1] = 0.0
    weighted = columns * roots
    spare_pivots = SPARE_CURVATURE * np.einsum("ji,ji->j", weighted, weighted)
    added_diagonal = np.diag(ridge + (spare_pivots == 0))  # A constant column gets a pivot of 1.
    for step in range(options.max_steps + 1):
        psi = r.clip(-delta, delta)
        inliers, weighted_psi = psi == r, s * psi
        np.multiply(columns, roots * inliers, out=weighted)
        gram, gradient = weighted @ weighted.T, columns @ weighted_psi
        if not delta > COLLAPSE * options.delta:
            return SmallFit(theta, delta, step, np.inf, False, r, gradient, gram)
        factor, has_weak_pivot = _factorise(gram, added_diagonal, spare_pivots)
        penalty_gradient = ridge * theta
        descent = -gradient - penalty_gradient
        move = lapack.dpotrs(factor, descent)[0]
        q, gap = move @ columns, float(descent @ move) / 2
        is_near = gap <= options.tol * dot(weighted_psi, psi) / 4
        is_near = is_near and _settled(delta, r, median_weights, options)
        proved = (
            is_near
            and not has_weak_pivot
            and not (inliers & (s > 0) & (np.abs(r + q) > delta)).any()
        )
        if proved or (is_near and has_weak_pivot) or step == options.max_steps:
            break
        if options.ratio:
            # The inliers' part of the gradient doesn't move with the threshold.
            outliers_pull = gradient - columns @ (weighted_psi * inliers)
            move_per_delta = lapack.dpotrs(factor, outliers_pull / -delta)[0]
            r_per_delta = move_per_delta @ columns
            change = _threshold_change(delta, r + q, r_per_delta, median_weights, options.ratio)
            if step >= UNDAMPED_STEPS and step % 3 != 2:
                change /= 2
            move, delta = move + change * move_per_delta, delta + change
            q += change * r_per_delta
        t = _step_length(delta, s, r, q, penalty_gradient @ move, ridge * move @ move)
        theta = theta + t * move
        r += t * q
    return SmallFit(theta, delta, step, gap, proved, r, gradient, gram)


def _factorise(gram: Array, added_diagonal: Array, spare_pivots: Array) -> tuple[Array, bool]:
    """Cholesky's factor, and whether a pivot had to be replaced."""
    matrix, replaced = gram + added_diagonal, False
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


def _settled(delta: float, r: Array, s: Array | None, options: SmallOptions) -> bool:
    if not options.ratio:
        return True
    wanted = options.ratio * weighted_median(np.abs(r), s)
    return abs(delta - wanted) <= options.threshold_rtol * delta


def _threshold_change(
    delta: float, r: Array, r_per_delta: Array, s: Array | None, ratio: float
) -> float:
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
        return slope + t * second + dot(weighted_q, (r + t * q).clip(-delta, delta))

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
