"""Compute the inverse Hessian of the reported coefficients, in the form of a whitening basis.

That is a matrix B with `Bᵀ H B = I` for the Hessian H, so that `B Bᵀ` is the inverse. A null (or
constant) direction is a change of coefficients that changes no fitted value, and the scatter is the
weighted Gram matrix of the centred columns.

Absorbed effects are those of categorical columns (factors) that are fitted but not reported. They
are partialled out of the reported columns first (Frisch, Waugh and Lovell), by the solver's own
elimination. So time and memory grow with the rows plus the levels.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import ROUNDING, Array
from .._linalg.direct import DirectSystem
from .._linalg.factors import DenseComplement, Elimination, FactorSums
from .._linalg.hessian import DiagonalHessian, FullHessian, MatrixFreeHessian, WeightedRows
from .._linalg.penalty import NO_PENALTY
from .._linalg.subproblem import Subproblem

# Partialling must leave less than this share of a column's variance to the absorbed effects, as
# their diagonal measures it.
_UNSOLVED_SHARE = 1e-19
# A partialled column is taken as exact to this share of its spread. That holds unless the factors
# are linked more weakly than in any data that has been tried.
_PRECISION = 1e-7
_BATCH_VALUES = 1 << 21  # The effects of a batch of columns take 16 MB.
_REFINEMENTS = 4  # Partialling is refined at most this often. Once is nearly always enough.
# If partialling leaves less than this share of a column's variance, subtraction has lost too many
# digits, and the remainder's variance is summed from the rows instead.
_CANCELLED = 1e-6
# A column whose part in a null direction of length 1 is below this has it only by rounding error.
_INVOLVED = 1e-5
_WELL_CONDITIONED = 1e-6  # Above this least eigenvalue, a Gram matrix can be whitened afterwards.


class Basis(NamedTuple):
    """A whitening basis, and the null directions that it can't determine.

    Each column of `vectors` and of `null` holds coefficients, with the intercept last.
    """

    vectors: Array  # orthonormal in the Hessian
    null: Array  # the directions that change no fitted value, with each constant column among them
    # Each column's spread, or 1 if it has none. Coefficients in `null` are compared in these units.
    sizes: Array
    rank: int  # without the absorbed effects
    is_well_conditioned: bool

    @property
    def scaled_null(self) -> Array:
        """An orthonormal basis of `null`, for columns of spread 1 and without the intercept."""
        return np.linalg.qr(self.null[:-1] * self.sizes[:, None])[0]

    def undetermined(self) -> Array:
        """Mark the coefficients that take part in a null direction."""
        terms = self.sizes @ np.abs(self.null[:-1])
        shifts_intercept = (np.abs(self.null[-1]) > _INVOLVED * terms).any()
        return np.append(np.linalg.norm(self.scaled_null, axis=1) > _INVOLVED, shifts_intercept)


def basis_of(rows: WeightedRows, reported: Array, absorbed: Array) -> Basis:
    """Compute the whitening basis for the Hessian of `rows`.

    `reported` and `absorbed` are masks of columns. Those in neither are held at 0.
    """
    if absorbed.any():
        return _partialled(rows, np.flatnonzero(reported), absorbed)
    least_squares = Subproblem(rows.problem, rows.hessian(FullHessian), allowed=reported)
    system, hessian = least_squares.system, least_squares.hessian
    assert isinstance(system, DirectSystem)
    null = _with_constant_columns(system, reported)
    return Basis(
        least_squares.whitening(),
        np.vstack([null, -hessian.mean @ null]),
        np.where(system.usable, np.sqrt(hessian.diagonal), 1.0),
        least_squares.rank,
        system.least > _WELL_CONDITIONED,
    )


def _with_constant_columns(system: DirectSystem, reported: Array) -> Array:
    """Return the system's null directions, and one more for each constant reported column."""
    constant = np.flatnonzero(reported & ~system.usable)
    units = np.zeros((len(reported), len(constant)))
    units[constant, np.arange(len(constant))] = 1.0
    return np.hstack([system.null, units])


def _less_effects(
    hessian: MatrixFreeHessian, columns: Array, absorbed: Array
) -> tuple[Array, Array]:
    """Regress each of `columns` on the absorbed effects, a batch at a time.

    Return the coefficients whose fitted values are the remainders, with a spare last column, and
    the remainders' scatter.
    """
    rows, usable = hessian.rows, absorbed & hessian.varies
    sums = FactorSums.of(rows, usable)
    elimination = Elimination(hessian, sums, usable, 0.0)
    remainders = np.zeros((len(usable) + 1, len(columns) + 1))
    scatter = np.zeros((len(columns), len(columns)))
    step = max(_BATCH_VALUES // len(usable), 1)
    for start in range(0, len(columns), step):
        batch = slice(start, min(start + step, len(columns)))
        remainders[:, batch], own = _remainders(hessian, elimination, columns[batch], usable)
        if start:
            scatter[:, batch] = remainders[:, :-1].T @ hessian.products(remainders[:, batch])[0]
            scatter[batch] = scatter[:, batch].T
        scatter[batch, batch] = own
    return remainders, scatter


def _remainders(
    hessian: MatrixFreeHessian, elimination: Elimination, columns: Array, usable: Array
) -> tuple[Array, Array]:
    rows, levels, variances = hessian.rows, np.flatnonzero(usable), hessian.diagonal[columns]
    gram, cross = rows.border(columns, levels)
    unpartialled = FullHessian.of(gram, rows.problem.centre[columns])
    # The right-hand sides are the levels' products with the centred columns.
    explained = np.zeros((len(usable), len(columns)))
    explained[levels] = cross[:, :-1] - cross[:, -1:] * (gram[:-1, -1] / gram[-1, -1])

    # Start from the columns themselves, and subtract effects until those explain no more.
    remainders = np.zeros((len(usable) + 1, len(columns)))
    remainders[columns, np.arange(len(columns))] = 1.0
    for attempt in range(_REFINEMENTS):
        effects = elimination.solve(explained, _UNSOLVED_SHARE / 100 * variances)
        remainders[:-1] -= effects
        remainders[-1] = -hessian.mean @ remainders[:-1]
        if not attempt and isinstance(elimination.complement, DenseComplement):  # a direct solve
            scatter = unpartialled.scatter - explained.T @ effects
            if (scatter.diagonal() > _CANCELLED * variances).all():
                return remainders, (scatter + scatter.T) / 2
        product, scatter = hessian.products(remainders)
        explained = (product[:-1] - np.outer(hessian.mean, product[-1])) * usable[:, None]
        unsolved = (1 / hessian.diagonal[usable]) @ np.square(explained[usable])
        if (unsolved <= _UNSOLVED_SHARE * variances + _rounding(hessian, columns)).all():
            return remainders, scatter
    raise ValueError(
        "The absorbed effects could not be partialled out to enough digits, so there are no "
        "standard errors. Their factors are too weakly linked: absorb fewer, or use coarser ones"
    )


def _rounding(hessian: MatrixFreeHessian, columns: Array) -> Array:
    """Return the variance that rounding adds to each column, which grows with its mean."""
    return hessian.total * np.square(ROUNDING * hessian.mean[columns])


def _partialled(rows: WeightedRows, columns: Array, absorbed: Array) -> Basis:
    """Compute the whitening basis of `columns`, with the absorbed effects partialled out."""
    hessian = rows.hessian(DiagonalHessian)
    assert isinstance(hessian, MatrixFreeHessian)
    vectors, scatter = _less_effects(hessian, columns, absorbed)
    remainders = vectors[:, :-1]

    def products(thetas: Array) -> tuple[Array, Array]:
        product, form = hessian.products(remainders @ thetas[:-1])
        return np.vstack([remainders.T @ product, np.zeros(thetas.shape[1])]), form

    precision = _PRECISION * np.sqrt(hessian.diagonal[columns]) + np.sqrt(
        _rounding(hessian, columns)
    )
    diagonal = np.maximum(scatter.diagonal(), 0.0)
    partialled = FullHessian(
        hessian.total, np.zeros(len(columns)), diagonal, scatter, products, precision
    )
    system = DirectSystem(
        partialled, NO_PENALTY, (np.sqrt(diagonal) > precision) & hessian.varies[columns]
    )
    reported_null = _with_constant_columns(system, np.ones(len(columns), bool))
    sizes = np.ones(len(absorbed))
    null = np.zeros((len(remainders), reported_null.shape[1]))
    null[columns] = reported_null
    sizes[columns] = np.where(system.usable, np.sqrt(diagonal), 1.0)
    root = system.inverse_root()
    width, step = root.shape[1], max(_BATCH_VALUES // vectors.shape[1], 1)
    for start in range(0, len(vectors), step):  # This is in place, as the array may be large.
        vectors[start : start + step, :width] = remainders[start : start + step] @ root
    vectors = np.ascontiguousarray(vectors[:, : width + 1])
    # The loss's threshold is estimated too, and its influence depends on the absorbed effects. The
    # constant vector stands in for them.
    vectors[:, -1] = 0.0
    vectors[-1, -1] = hessian.total**-0.5
    return Basis(vectors, null, sizes, width - system.null.shape[1], False)


def left_out_columns(basis: Basis) -> Array:
    """Find the columns that are combinations of earlier ones, which R's `lm` also leaves out."""
    null = basis.scaled_null
    chosen = []
    # From the last column backwards, leave out each that has a part in a null direction, and keep
    # only the directions in which it has none.
    for j in np.flatnonzero(np.linalg.norm(null, axis=1) > _INVOLVED)[::-1]:
        if (size := np.linalg.norm(null[j])) > _INVOLVED:
            chosen.append(j)
            null = null - np.outer(null @ null[j], null[j]) / size**2
    return np.array(chosen[::-1], np.intp)


def without_columns(theta: Array, basis: Basis, columns: Array) -> Array:
    """Return coefficients with the same fitted values as `theta`, and 0 for left-out `columns`."""
    scaled = basis.null[columns] * basis.sizes[columns, None]
    return theta - basis.null @ np.linalg.lstsq(scaled, theta[columns] * basis.sizes[columns])[0]
