"""Fit a Huber regression by Newton's method in one call, for rows that fit in the cache.

Each step moves the coefficients and the threshold together. With the inliers held fixed, the
residuals after a step are linear in the threshold, and a secant step seeks the threshold that they
imply. A line search on slopes guards the step. The fit is "proved" once the duality gap is within
the tolerance; see docs/derivations.md. A fit that can't be proved here, as with collinear columns
or no noise, is left to the general solver.

This is the NumPy definition. `compiled/small.py` has the kernel, which `fit_many` runs too.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from .arrays import Array, Values, dot, minimum, weighted_median

COLLAPSE = 1e-6  # A threshold that falls to this share of the first may be on its way to 0.
# As a safeguard, the secant's threshold stays within this factor of the implied threshold.
SECANT_REACH = 3.0
# After this many steps, two of every three changes of the threshold are halved, which ends cycles.
UNDAMPED_STEPS = 10
SLOPE_LEFT = 0.3  # A line search ends when the slope's size is at most this share of its first.
TRIALS = 30  # A line search evaluates at most this many slopes; it nearly always needs 2 or 3.
# A Cholesky pivot below this share of the Gram matrix's diagonal entry has lost half of its digits.
WEAK_PIVOT = 1e-8
SPARE_CURVATURE = 0.3  # This share of a column's mean square is added to its pivot if that is weak.
# Subtracting outliers from the Gram matrix loses digits if they made up most of a diagonal entry.
# So a column is computed afresh if its entry falls below this share of its value over all rows,
# which limits the loss to about one digit.
_LEAST_UPDATED_SHARE = 0.1


class SmallOptions(NamedTuple):
    """The options of `fit_small`."""

    delta: float  # the threshold; with a `ratio`, only the first one
    # the ratio of the threshold to the median absolute residual, or 0 for a fixed threshold
    ratio: float
    ridge: float  # the strength of the ridge penalty, which spares the intercept
    tol: float  # the tolerance of the duality gap, relative to half the mean of ψ²
    threshold_rtol: float  # the relative tolerance of an estimated threshold
    max_steps: int


class SmallFit(NamedTuple):
    """What `fit_small` returns. The sums are those at `theta`."""

    theta: Array
    delta: float  # the final threshold
    steps: int
    gap: float  # Newton's estimate of the duality gap; infinite if the threshold collapsed
    proved: bool  # whether that estimate is a bound, and within the tolerance
    residuals: Array
    gradient: Array  # the gradient of the loss, without the penalty
    gram: Array  # the Gram matrix of the inliers; only its upper triangle counts


@np.errstate(all="ignore")
def fit_small(columns: Array, y: Array, s: Array, options: SmallOptions, theta: Array) -> SmallFit:
    """Minimise the penalised Huber loss, starting at `theta`, whose last entry is the intercept.

    `columns` has a row for each centred column of X, and a last row of ones. The weights `s` sum
    to 1. Below, `move` is a step's change of `theta`, and `q` its change of the residuals.
    """
    r = theta @ columns - y
    delta = options.delta
    median_weights = None if (s == s[0]).all() else s
    ridge = np.full(len(theta), options.ridge)
    ridge[-1] = 0.0
    weighted = columns * np.sqrt(s)
    gram, inliers = weighted @ weighted.T, np.ones(len(y), bool)
    mean_squares = gram.diagonal()
    spare_pivots = SPARE_CURVATURE * mean_squares
    is_constant = spare_pivots == 0
    added_diagonal = np.diag(ridge + is_constant)  # The mask adds 1 to a constant column's pivot.
    for step in range(options.max_steps + 1):
        # The Hessian of the loss is the Gram matrix of the inliers.
        psi = r.clip(-delta, delta)
        were_inliers, inliers = inliers, psi == r
        weighted_psi = s * psi
        gram = _updated_gram(gram, weighted, were_inliers, inliers, mean_squares)
        gradient = columns @ weighted_psi
        if not delta > COLLAPSE * options.delta:
            return SmallFit(theta, delta, step, np.inf, False, r, gradient, gram)

        # Solve for Newton's step at the present threshold.
        cholesky, has_weak_pivot = _factorise(gram, added_diagonal, spare_pivots)
        penalty_gradient = ridge * theta
        descent = -gradient - penalty_gradient
        move = lapack.dpotrs(cholesky, descent)[0]
        q = move @ columns

        # The predicted decrease is the duality gap, if the solve is sound and the step keeps every
        # inlier within the threshold.
        gap = float(descent @ move) / 2
        is_near = gap <= options.tol * dot(weighted_psi, psi) / 4
        is_near = is_near and _is_settled(delta, r, median_weights, options)
        proved = (
            is_near
            and not has_weak_pivot
            and not (inliers & (s > 0) & (np.abs(r + q) > delta)).any()
        )
        if proved or (is_near and has_weak_pivot) or step == options.max_steps:
            break

        # Change an estimated threshold too, and correct the step for that change.
        if options.ratio:
            # The inliers' part of the gradient doesn't move with the threshold.
            outliers_pull = gradient - columns @ (weighted_psi * inliers)
            move_per_delta = lapack.dpotrs(cholesky, outliers_pull / -delta)[0]
            r_per_delta = move_per_delta @ columns
            change = _threshold_change(delta, r + q, r_per_delta, median_weights, options.ratio)
            if step >= UNDAMPED_STEPS and step % 3 != 2:
                change /= 2
            delta = delta + change
            move = move + change * move_per_delta
            q += change * r_per_delta

        t = _step_length(delta, s, r, q, penalty_gradient @ move, ridge * move @ move)
        theta = theta + t * move
        r += t * q
    return SmallFit(theta, delta, step, gap, proved, r, gradient, gram)


def _updated_gram(
    gram: Array, weighted: Array, were_inliers: Array, inliers: Array, mean_squares: Array
) -> Array:
    """Turn the Gram matrix of the rows that `were_inliers` into that of the `inliers`.

    Few rows cross the threshold in a step, so only their products are added or taken away.
    `mean_squares` is the diagonal of the Gram matrix of all rows.
    """
    crossed = (inliers != were_inliers).nonzero()[0]
    values = weighted.take(crossed, axis=1)
    gram = gram + (values * np.where(inliers[crossed], 1.0, -1.0)) @ values.T
    inexact = ~(gram.diagonal() >= _LEAST_UPDATED_SHARE * mean_squares)
    if inexact.any():
        gram[inexact] = (weighted[inexact] * inliers) @ weighted.T
        gram[:, inexact] = gram[inexact].T
    return gram


def _factorise(gram: Array, added_diagonal: Array, spare_pivots: Array) -> tuple[Array, bool]:
    """Return the Cholesky factor of `gram + added_diagonal`, and whether it had a weak pivot.

    The first weak pivot is raised by its entry of `spare_pivots`, and the factorisation is
    repeated until none is weak.
    """
    matrix = gram + added_diagonal
    had_weak_pivot = False
    for _ in range(len(gram) + 1):
        cholesky, failed_at = lapack.dpotrf(matrix)
        weak = ~(cholesky.diagonal() ** 2 > WEAK_PIVOT * gram.diagonal())  # NaN is weak too.
        if failed_at:  # LAPACK counts from 1, and gives 0 for success.
            weak[failed_at - 1] = True
        if not weak.any():
            break
        had_weak_pivot = True
        first = weak.argmax()
        matrix[first, first] += spare_pivots[first]
    return cholesky, had_weak_pivot


def _is_settled(delta: float, r: Array, s: Array | None, options: SmallOptions) -> bool:
    """Tell whether the threshold is fixed, or within tolerance of the implied one."""
    if not options.ratio:
        return True
    implied = options.ratio * weighted_median(np.abs(r), s)
    return abs(delta - implied) <= options.threshold_rtol * delta


def _threshold_change(
    delta: float, r: Array, r_per_delta: Array, s: Array | None, ratio: float
) -> float:
    """Return a change of the threshold, by one secant step on its shortfall.

    The shortfall is the implied threshold, `ratio · median |r + change · r_per_delta|`, less
    `delta + change`. It is evaluated at no change, and at a change of that first shortfall. If the
    secant points the other way, the first shortfall is used as the change.
    """
    implied = ratio * weighted_median(np.abs(r), s)
    shortfall = implied - delta
    next_shortfall = ratio * weighted_median(np.abs(r + shortfall * r_per_delta), s) - implied
    change = shortfall
    if shortfall * (shortfall - next_shortfall) > 0:
        change = shortfall * shortfall / (shortfall - next_shortfall)
    return min(max(delta + change, implied / SECANT_REACH), implied * SECANT_REACH) - delta


def _step_length(
    delta: float, s: Array, r: Array, q: Array, penalty_slope: float, penalty_curvature: float
) -> float:
    """Find a step length `t` at which the objective's slope along `r + t · q` is nearly 0.

    `t` starts at 1, and triples until the slope is positive. Then false position narrows the
    bracket. If the trials run out, the longest step with a negative slope is returned.
    """
    weighted_q = s * q

    def slope_at(t: float) -> float:
        psi = (r + t * q).clip(-delta, delta)
        return penalty_slope + t * penalty_curvature + dot(weighted_q, psi)

    first_slope = slope_at(0.0)
    if not first_slope < 0:
        return 0.0
    low, low_slope = 0.0, first_slope
    high, high_slope = 0.0, 0.0  # `high` is 0 until a positive slope has been found.
    t = 1.0
    for _ in range(TRIALS - 1):
        slope = slope_at(t)
        if abs(slope) <= -SLOPE_LEFT * first_slope:
            return t
        if slope < 0:
            low, low_slope = t, slope
        else:
            high, high_slope = t, slope
        # Stay a tenth of the bracket away from its ends, so that it always shrinks.
        share = min(max(low_slope / (low_slope - high_slope), 0.1), 0.9)
        t = low + share * (high - low) if high else 3.0 * t
    return low


# Many fits
# ---------
# The kernel of `fit_many` shares these small-sample rules of the sandwich with `summary`.

# An estimated threshold and the coefficients depend on each other, which divides a row's influence
# on the threshold by a factor near 1. In a small sample that factor's estimate is noisy, so it is
# kept at or above this.
LEAST_FEEDBACK = 0.3
UNSEEN = 1e-5  # A leverage within this of 1 leaves nothing of the noise in the residual.
LEAST_SEEN = 0.9  # A coefficient has an error only if this share of its noise is seen.
NORMAL_DF = 500  # From here on, Student's 95% interval is within 0.25% of the normal one.


def median_window(sample_size: float) -> float:
    """Return the share of the rows, on each side of the median absolute residual, from which the
    density at that median is estimated.
    """
    return minimum(sample_size ** (-1 / 3), 0.25)


def satterthwaite(first: Values, second: Values, fourth: Values) -> Values:
    """Return the degrees of freedom of a coefficient's estimated variance.

    The arguments are sums over the units, of powers of `share / (1 − leverage)`. The units'
    residuals are taken to be correlated only through this coefficient, which is exact for a mean.
    """
    return first * first / (second + second * second - fourth)


class Groups(NamedTuple):
    """The data of each fit in `fit_many`.

    Fit `k` takes the rows `rows[starts[k]:stops[k]]`, and the targets `y[targets[k]]`.
    """

    rows: Array
    starts: Array
    stops: Array
    targets: Array
    y: Array
    weights: Array


class Results(NamedTuple):
    """The arrays that `fit_many` fills in, with a row or an entry for each fit."""

    thetas: Array  # the intercept is last
    errors: Array  # the standard errors of `thetas`; left alone under a penalty
    df: Array  # their degrees of freedom
    medians: Array  # the medians of the absolute residuals; left alone where the fit is not proved
