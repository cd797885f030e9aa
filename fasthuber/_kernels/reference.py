"""Compute each operation on a block of rows in NumPy and SciPy.

These functions define the operations, run small jobs, and are what the compiled kernels are tested
against. The glossary in docs/architecture.md has the symbols.

Where a `centre` is given, it is subtracted from the stored values alone. So it must be 0 for any
column that some row of a sparse X does not store.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from .arrays import Array, dot, weighted_median
from .loss import Huber, Loss
from .operands import BiasSums, Distribution, Line, LineSums, Matrix, SweepQuery, SweepSums, Totals
from .small import fit_small as fit_small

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


@dataclass(frozen=True, eq=False)
class _Values:
    """This `Distribution` keeps every value, so it never needs a second, narrower pass."""

    values: Array
    weights: Array

    def __add__(self, other: Any) -> Any:
        return _Values(np.append(self.values, other.values), np.append(self.weights, other.weights))

    def including(self, values: Array, weights: Array) -> Distribution:
        return self + _Values(values, weights)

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
def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None) -> tuple[Totals, Array]:
    """Return the totals, and the absolute residuals."""
    psi = loss.derivative(r)
    weighted_psi = s * psi
    totals = Totals(
        loss=dot(s, loss.value(r)),
        squares=dot(weighted_psi, psi),
        products=dot(weighted_psi, r),
        outlying=dot(s, loss.curvature(r) == 0),
        fenchel_gap=0.0 if duals is None else dot(s, loss.fenchel_gap(r, duals)),
        infeasibility=0.0 if duals is None else dot(s, loss.infeasibility(duals)),
    )
    return totals, np.abs(r)


@np.errstate(all="ignore")
def follow(loss: Loss, s: Array, line: Line, t: float) -> tuple[LineSums, Array, Array]:
    """Return the sums and the residuals at the step length `t`, and the line's dual values."""
    move = t * line.q
    weighted_q = s * line.q
    r = line.r + move
    sums = LineSums(
        difference=dot(s, loss.difference(line.r, move)),
        slope=dot(weighted_q, loss.derivative(r)),
        curvature=dot(weighted_q, loss.curvature(r) * line.q),
        travel=dot(s, np.abs(line.q)),
    )
    return sums, r, loss.derivative(line.r) + line.h * line.q


@np.errstate(all="ignore")
def reweigh(loss: Loss, old: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Take a step of length `t` that was planned for the loss `old`, and prepare the next one.

    Return the new residuals, and for `loss` the rows' curvatures in Newton's model and `s · ψ`.
    """
    r = line.r + t * line.q
    duals = old.derivative(line.r) + line.h * line.q
    return r, loss.newton_weight(r, old, line.r, duals, line.h), s * loss.derivative(r)


@np.errstate(all="ignore")
def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> BiasSums:
    """Compare `loss` with the quantile's loss that it smooths, as docs/derivations.md does."""
    r = line.r + t * line.q
    predicted = loss.derivative(line.r) + line.h * line.q
    psi = loss.derivative(r)
    duals = loss.derivative(predicted)  # Huber's ψ clips them to their bounds.
    return BiasSums(
        of_inliers=dot(
            s * loss.curvature(r), np.maximum(loss.low * psi, loss.high * psi) - psi * psi
        ),
        of_duals=dot(s, 0.5 * (psi - duals) * (psi + duals)),
        overstep=dot(s, np.abs(predicted - duals)),
    )


@np.errstate(all="ignore")  # The first sweep may meet values that have not been checked.
def sweep(
    X: Matrix, y: Array, s: Array, centre: Array, was_core: Array, query: SweepQuery
) -> tuple[SweepSums, Array]:
    """Compute all the sums for one Newton step in the coefficients and the threshold together.

    The step's Hessian is the Gram matrix of the core rows, which lie well within the threshold.
    Only its change is returned, from the rows that have entered or left the core since `was_core`.
    The second result is 1 for each row of the new core.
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
    sums = SweepSums(
        weighted_gram(X, centre, s * core - s * was_core),
        np.vstack([values.T @ vectors, vectors.sum(axis=0)]),
        totals,
        float(in_window.sum()),
        distribution(abs_residuals, s, query.low, query.high),
        [_largest_magnitudes(values)] if query.wants_extents else [],
    )
    return sums, core


def _largest_magnitudes(values: Any) -> Array:
    if not sp.issparse(values):
        return np.abs(values).max(axis=0)
    largest = np.zeros(values.shape[1])
    np.maximum.at(largest, values.indices, np.abs(values.data))
    return largest
