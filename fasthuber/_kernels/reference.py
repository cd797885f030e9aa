"""Compute each operation on a block of rows in NumPy and SciPy.

These functions define the operations, run small jobs, and are what the compiled kernels are tested
against. `A` stands for X with a last column of ones, `s` for the rows' weights, and `r` for their
residuals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from .arrays import Array, dot, weighted_median
from .loss import Huber, Loss
from .operands import Distribution, Line, Matrix, SmallFit, SmallOptions, SweepQuery, SweepSums

# Products
# --------
# Compute matrix products and weighted Gram matrices for a block of rows of X.
#
# `A` stands for X with a last column of ones, for the intercept, and `s` for the rows' weights.
#
# Where a `centre` is given, it is subtracted from the stored values alone. So it must be 0 for any
# column that some row of a sparse X does not store.

# With at least this many columns, it pays to let BLAS compute only half of a Gram matrix.
_SYMMETRIC_COLUMNS = 32


def centred(X: Matrix, centre: Array) -> Any:
    """`X − centre`, which stays sparse if X is."""
    values = X.operand
    if not sp.issparse(values):
        return values - centre
    data = values.data - centre[values.indices]
    return sp.csr_array((data, values.indices, values.indptr), shape=values.shape)


def matvec(X: Matrix, w: Array, b: float) -> Array:
    """`X @ w + b`."""
    return X.operand @ w + b


def rmatvec(X: Matrix, v: Array) -> Array:
    """`A.T @ v`."""
    return np.append(X.operand.T @ v, v.sum())


def normal_matvec(X: Matrix, s: Array, theta: Array) -> Array:
    """`A.T @ diag(s) @ A @ theta`."""
    return rmatvec(X, s * matvec(X, theta[:-1], theta[-1]))


def _weighted_product(left: Any, s: Array, right: Any) -> Array:
    """`left.T @ diag(s) @ right`, as a dense array."""
    if not sp.issparse(right):
        return left.T @ (s[:, None] * right)
    data = right.data * np.repeat(s, np.diff(right.indptr))
    return (left.T @ sp.csr_array((data, right.indices, right.indptr), right.shape)).toarray()


def _gram_with_ones(values: Any, s: Array) -> Array:
    """Return the weighted Gram matrix of `values` with a last column of ones."""
    gram = np.empty((values.shape[1] + 1,) * 2)
    if sp.issparse(values) or values.shape[1] < _SYMMETRIC_COLUMNS:
        gram[:-1, :-1] = _weighted_product(values, s, values)
    else:
        # BLAS uses the symmetry only in a product `B.T @ B`, so rows are scaled by the roots of
        # their weights. Negative weights, which take rows out of a sum, need a second product.
        added, removed = (
            values[rows] * np.sqrt(np.abs(s[rows]))[:, None] for rows in (s > 0, s < 0)
        )
        gram[:-1, :-1] = added.T @ added - removed.T @ removed
    gram[-1] = gram[:, -1] = np.append(values.T @ s, s.sum())
    return gram


def weighted_gram(X: Matrix, centre: Array, s: Array) -> Array:
    """Return `A.T @ diag(s) @ A` for the centred X.

    Callers must read only the upper triangle, since the compiled back end promises no more.
    """
    return _gram_with_ones(centred(X, centre), s)


def border(
    X: Matrix, centre: Array, s: Array, columns: Array, levels: Array
) -> tuple[Array, Array]:
    """Return two blocks of `weighted_gram`, for X that has categorical columns.

    The first is the Gram matrix of `columns` and the intercept. The second has a row for each of
    the one-hot columns `levels`, with its products with `columns` and the intercept.
    """
    values = centred(X, centre)
    chosen, one_hots = values[:, columns], values[:, levels]
    cross = np.column_stack([_weighted_product(one_hots, s, chosen), one_hots.T @ s])
    return _gram_with_ones(chosen, s), cross


def table_gram(table: Array) -> Array:
    """Return `table.T @ table`, for a dense array that may be mostly zeros.

    As with `weighted_gram`, callers must read only the upper triangle.
    """
    return table.T @ table


def gram_diagonal(X: Matrix, centre: Array, s: Array) -> Array:
    """The last column of `weighted_gram` and its diagonal, side by side."""
    values = centred(X, centre)
    moments = np.full((X.d + 1, 2), s.sum())  # The intercept's row keeps this value.
    moments[:-1, 0] = values.T @ s
    moments[:-1, 1] = _squares(values).T @ s
    return moments


def _squares(values: Any) -> Any:
    if not sp.issparse(values):
        return np.square(values, dtype=np.float64)
    data = np.square(values.data, dtype=np.float64)
    return sp.csr_array((data, values.indices, values.indptr), shape=values.shape)


def squared_norms(X: Matrix, centre: Array | None = None, scales: Array | None = None) -> Array:
    """For each row, `Σⱼ scalesⱼ · (xⱼ − centreⱼ)²`. By default that is `‖x‖²`."""
    squares = _squares(X.operand if centre is None else centred(X, centre))
    return squares @ (np.ones(X.d) if scales is None else scales[: X.d])


def presence(X: Any, s: Array) -> Array:
    """For each column of a sparse X, the weight of the rows that store it."""
    values = X.array()
    sums = np.bincount(values.indices, np.repeat(s, np.diff(values.indptr)), X.d)
    return sums.astype(np.float64, copy=False)


def mark_columns(indices: Array, marks: Array) -> None:
    marks[indices] = True


def renumber(indices: Array, ranks: Array, out: Array) -> None:
    """Write the columns' new numbers to `out`, from the table of `ranks_of`."""
    words, earlier = ranks[indices >> 5], (np.uint64(1) << (indices & 31)) - np.uint64(1)
    out[:] = (words >> 32) + np.bitwise_count(words & earlier)


# Medians
# -------
# Find an exact weighted median over blocks of rows, by keeping all their values.


@dataclass(frozen=True, eq=False)
class _Values:
    """This `Distribution` keeps every value, so it never needs a second, narrower pass."""

    values: Array
    weights: Array

    def __add__(self, other: Any) -> Any:
        return _Values(np.append(self.values, other.values), np.append(self.weights, other.weights))

    @property
    def window(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def median(self, zoom: Callable[[float, float], Any], rtol: float) -> float:
        return self._exact_median

    @cached_property
    def _exact_median(self) -> float:
        return weighted_median(self.values, self.weights)


def distribution(values: Array, weights: Array, low: float, high: float) -> Distribution:
    """Return the values' distribution.

    `low` and `high` say where the median is expected. Only the compiled back end needs that.
    """
    return _Values(values, weights)


# Sums over residuals
# -------------------
# Compute weighted sums over a block's residuals, for any loss.
#
# At the length `t` of a step the residuals are `line.r + t · line.q`, and `line.h` holds the rows'
# curvatures in Newton's quadratic model. The dual values are the ψ that this model predicts after
# a full step, `ψ(line.r) + line.h · line.q`. They give the duality gap, which bounds how far the
# objective is above its minimum.
#
# NumPy evaluates every branch of a piecewise loss, and unused branches may overflow. So its
# warnings are turned off, as they are in a compiled kernel.


@np.errstate(all="ignore")
def total_loss(loss: Loss, s: Array, r: Array) -> float:
    return dot(s, loss.value(r))


@np.errstate(all="ignore")
def total_difference(loss: Loss, s: Array, r: Array, move: Array) -> float:
    """Return how much `total_loss` rises if `move` is added to the residuals."""
    return dot(s, loss.difference(r, move))


@np.errstate(all="ignore")
def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None) -> tuple[Array, Array]:
    """Return six weighted sums, and the absolute residuals.

    The sums are of (0) the loss, (1) ψ², (2) ψ · r, (3) the rows where ψ′ is 0, (4) the Fenchel gap
    and (5) the infeasibility of the dual values. The last two are 0 without `duals`.
    """
    psi = loss.derivative(r)
    weighted_psi = s * psi
    sums = np.zeros(6)
    sums[0] = dot(s, loss.value(r))
    sums[1] = dot(weighted_psi, psi)
    sums[2] = dot(weighted_psi, r)
    sums[3] = dot(s, loss.curvature(r) == 0)
    if duals is not None:
        sums[4] = dot(s, loss.fenchel_gap(r, duals))
        sums[5] = dot(s, loss.infeasibility(duals))
    return sums, np.abs(r)


@np.errstate(all="ignore")
def follow(loss: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Return four weighted sums and the residuals at the step length `t`, and the dual values.

    The sums are of (0) the change of the loss, (1, 2) its two derivatives in `t`, and (3) `|q|`.
    """
    move = t * line.q
    weighted_q = s * line.q
    r = line.r + move
    sums = [
        dot(s, loss.difference(line.r, move)),
        dot(weighted_q, loss.derivative(r)),
        dot(weighted_q, loss.curvature(r) * line.q),
        dot(s, np.abs(line.q)),
    ]
    return np.array(sums), r, loss.derivative(line.r) + line.h * line.q


@np.errstate(all="ignore")
def reweigh(loss: Loss, old: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Take a step of length `t` that was planned for the loss `old`, and prepare the next one.

    Return the new residuals, and for `loss` the rows' curvatures in Newton's model and `s · ψ`.
    """
    r = line.r + t * line.q
    duals = old.derivative(line.r) + line.h * line.q
    return r, loss.newton_weight(r, old, line.r, duals, line.h), s * loss.derivative(r)


@np.errstate(all="ignore")
def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Measure how far the duality gap of the loss `max(low · r, high · r)` exceeds `loss`'s gap.

    That piecewise linear loss is a quantile's, and `loss` is its smoothed form with the bounds
    `low` and `high`. Return three sums, the absolute residuals, and the weights with those of the
    inliers set to 0. The sums are (0) the part of the difference that comes from inliers, (1) the
    part from dual values that differ from ψ, and (2) how far the dual values overstep their bounds.
    """
    r = line.r + t * line.q
    predicted = loss.derivative(line.r) + line.h * line.q
    psi = loss.derivative(r)
    duals = loss.derivative(predicted)  # Huber's ψ clips them to their bounds.
    inlier_weights = s * loss.curvature(r)
    sums = [
        dot(inlier_weights, np.maximum(loss.low * psi, loss.high * psi) - psi * psi),
        dot(s, 0.5 * (psi - duals) * (psi + duals)),
        dot(s, np.abs(predicted - duals)),
    ]
    return np.array(sums), np.abs(r), s - inlier_weights


# Sweeps
# ------
# Compute a block's residuals together with the sums that a solver needs from them.
#
# A compiled kernel does each of these functions with one read of X.


def gradient_pass(X: Matrix, y: Array, s: Array, theta: Array, loss: Loss) -> tuple[Array, Array]:
    """Return the gradient of the weighted loss at `theta`, and the residuals."""
    r = matvec(X, theta[:-1], theta[-1]) - y
    return rmatvec(X, s * loss.derivative(r)), r


@np.errstate(all="ignore")  # The first sweep may meet values that have not been checked.
def sweep(
    X: Matrix, y: Array, s: Array, centre: Array, was_core: Array, query: SweepQuery
) -> SweepSums:
    """Compute all the sums for one Newton step in the coefficients and the threshold together.

    The step's Hessian is the Gram matrix of the core rows, which lie well within the threshold.
    Only its change is returned, from the rows that have entered or left the core since `was_core`.
    The window is the range of absolute residuals from `query.low` to `query.high`, around their
    expected median.
    """
    values = centred(X, centre)
    r = values @ query.theta[:-1] + query.theta[-1] - (y - query.offset)
    totals, abs_residuals = evaluate(query.loss, s, r, None)
    weighted_psi = s * query.loss.derivative(r)
    in_window = s * ((query.low <= abs_residuals) & (abs_residuals <= query.high))
    outliers_psi = weighted_psi * (1 - query.loss.curvature(r))
    # Products of X with these give the gradient, how that changes with the threshold, and how the
    # median absolute residual changes with the coefficients.
    vectors = np.column_stack([weighted_psi, outliers_psi, np.where(r > 0, in_window, -in_window)])
    core = (query.core_loss.curvature(r) > 0).astype(np.uint8)
    return SweepSums(
        weighted_gram(X, centre, s * core - s * was_core),
        np.vstack([values.T @ vectors, vectors.sum(axis=0)]),
        totals[:4],
        float(in_window.sum()),
        distribution(abs_residuals, s, query.low, query.high),
        _largest_magnitudes(values) if query.wants_extents else np.zeros(X.d),
        core,
    )


def _largest_magnitudes(values: Any) -> Array:
    if not sp.issparse(values):
        return np.abs(values).max(axis=0)
    largest = np.zeros(values.shape[1])
    np.maximum.at(largest, values.indices, np.abs(values.data))
    return largest


# A whole small fit
# -----------------
# Fit a Huber regression by Newton's method in one call, for rows that fit in the cache.
#
# The threshold `delta` is either fixed, or wanted at a given ratio to the median absolute
# residual. Inliers are the rows whose residual `r` is within it, and ψ is `r` clipped to it.
#
# Each step moves the coefficients and the threshold together. With the inliers held fixed, the
# residuals after a step are linear in the threshold, and a secant step seeks the threshold that
# has the wanted ratio to them. A line search on slopes guards the step. The fit is "proved" once
# the duality gap, a bound on the objective's distance from its minimum, is within the tolerance;
# see docs/derivations.md. A fit that can't be proved here, as with collinear columns or no noise,
# is left to the general solver `Newton`.

COLLAPSE = 1e-6  # A threshold that falls to this share of the first may be on its way to 0.
# As a safeguard, the secant's threshold stays within this factor of the wanted threshold.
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
    """Tell whether the threshold is fixed, or within tolerance of the wanted one."""
    if not options.ratio:
        return True
    wanted = options.ratio * weighted_median(np.abs(r), s)
    return abs(delta - wanted) <= options.threshold_rtol * delta


def _threshold_change(
    delta: float, r: Array, r_per_delta: Array, s: Array | None, ratio: float
) -> float:
    """Return a change of the threshold, by one secant step on its shortfall.

    The shortfall is the wanted threshold, `ratio · median |r + change · r_per_delta|`, less
    `delta + change`. It is evaluated at no change, and at a change of that first shortfall. If the
    secant points the other way, the first shortfall is used as the change.
    """
    wanted = ratio * weighted_median(np.abs(r), s)
    shortfall = wanted - delta
    next_shortfall = ratio * weighted_median(np.abs(r + shortfall * r_per_delta), s) - wanted
    change = shortfall
    if shortfall * (shortfall - next_shortfall) > 0:
        change = shortfall * shortfall / (shortfall - next_shortfall)
    return min(max(delta + change, wanted / SECANT_REACH), wanted * SECANT_REACH) - delta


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
