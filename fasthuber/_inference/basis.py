"""The inverse Hessian of the reported coefficients, as a whitening basis.

Absorbed effects are partialled out of the reported columns first (Frisch, Waugh and Lovell), by the
solver's own elimination. So time and memory grow with the rows plus the levels.
"""

from typing import Any, NamedTuple

import numpy as np

from .._kernels.arrays import Array
from .._linalg.direct import DirectSystem, whitening
from .._linalg.elimination import Elimination, FactorSums, in_border
from .._linalg.hessian import DiagonalHessian, FullHessian
from .._linalg.matrix_free import MatrixFreeHessian, WeightedRows
from .._linalg.numerics import ROUNDING
from .._linalg.penalty import Penalty

# Partialling must leave less than this share of a column's variance to the absorbed effects, as
# their diagonal measures it.
_SOLVED = 1e-19
# The partialled column is then exact to this share of its spread, unless the factors are linked
# more weakly than in any data that has been tried.
_PRECISION = 1e-7
_REFINEMENTS = 4  # Partialling is refined at most this often. Once is nearly always enough.
_CANCELLED = 1e-6  # Below this share of a column's variance, what is left is summed from the rows.
_INVOLVED = 1e-5  # A column with a smaller part in a constant direction has it by rounding.
_WELL_CONDITIONED = 1e-6  # Above this least eigenvalue, a Gram matrix can be whitened afterwards.


class Basis(NamedTuple):
    """Vectors are columns of coefficients, with the intercept last."""

    vectors: Array  # orthonormal in the Hessian
    null: Array  # the directions that change no fitted value, with each constant column among them
    # the sizes of the columns, by which a coefficient's part in such a direction is judged
    sizes: Array
    rank: int  # without the absorbed effects
    is_well_conditioned: bool

    @property
    def scaled_null(self) -> Array:
        """An orthonormal basis of `null`, for columns of size 1 and without the intercept."""
        return np.linalg.qr(self.null[:-1] * self.sizes[:, None])[0]

    def undetermined(self) -> Array:
        """A mask of the coefficients that take part in `null`."""
        terms = self.sizes @ np.abs(self.null[:-1])
        shifts_intercept = (np.abs(self.null[-1]) > _INVOLVED * terms).any()
        return np.append(np.linalg.norm(self.scaled_null, axis=1) > _INVOLVED, shifts_intercept)


def basis_of(rows: WeightedRows, reported: Array, absorbed: Array) -> Basis:
    """`reported` and `absorbed` are masks of columns. Those in neither are held at 0."""
    if absorbed.any():
        return _partialled(rows, np.flatnonzero(reported), absorbed)
    intercept = rows.problem.fit_intercept
    hessian: Any = rows.hessian(FullHessian, rows.sums(FullHessian))
    hessian = hessian if intercept else hessian.without_intercept()
    system = DirectSystem(hessian, Penalty(), reported & hessian.varies)
    null = _with_constant_columns(system, reported)
    vectors = whitening(system, intercept)
    sizes = np.where(system.usable, np.sqrt(hessian.diagonal), 1.0)
    rank = vectors.shape[1] - system.null.shape[1]
    return Basis(
        vectors,
        np.vstack([null, -hessian.mean @ null]),
        sizes,
        rank,
        system.least > _WELL_CONDITIONED,
    )


def _with_constant_columns(system: DirectSystem, reported: Array) -> Array:
    constant = np.flatnonzero(reported & ~system.usable)
    units = np.zeros((len(reported), len(constant)))
    units[constant, np.arange(len(constant))] = 1.0
    return np.hstack([system.null, units])


def _less_effects(
    hessian: MatrixFreeHessian, columns: Array, absorbed: Array
) -> tuple[Array, Array]:
    """What the absorbed effects leave of each of `columns`, as coefficients, and its scatter."""
    rows, levels = hessian.rows, np.flatnonzero(absorbed)
    usable, variances = absorbed & hessian.varies, hessian.diagonal[columns]
    sums = FactorSums.of(rows, np.flatnonzero(in_border(rows.problem.shape) & usable))
    elimination = Elimination(hessian, sums, usable, 0.0)
    gram, cross = rows.border(columns, levels)
    own = FullHessian.of(gram, rows.problem.centre[columns])
    explained = np.zeros((len(usable), len(columns)))
    explained[levels] = cross[:, :-1] - cross[:, -1:] * (gram[:-1, -1] / gram[-1, -1])
    explained[~usable] = 0.0

    rests = np.zeros((len(usable) + 1, len(columns)))
    rests[columns, np.arange(len(columns))] = 1.0
    for attempt in range(_REFINEMENTS):
        effects = elimination.solve(explained, _SOLVED / 100 * variances)
        rests[:-1] -= effects
        rests[-1] = -hessian.mean @ rests[:-1]
        if not attempt and sums.crosstab is None:  # Nothing was left to iteration.
            scatter = own.scatter - explained.T @ effects
            if (scatter.diagonal() > _CANCELLED * variances).all():
                return rests, (scatter + scatter.T) / 2
        product, scatter = hessian.products(rests)
        explained = (product[:-1] - np.outer(hessian.mean, product[-1])) * usable[:, None]
        left = (1 / hessian.diagonal[usable]) @ np.square(explained[usable])
        if (left <= _SOLVED * variances + _rounding(hessian, columns)).all():
            return rests, scatter
    raise ValueError(
        "The absorbed effects could not be partialled out to enough digits, so there are no "
        "standard errors. Their factors are too weakly linked: absorb fewer, or use coarser ones"
    )


def _rounding(hessian: MatrixFreeHessian, columns: Array) -> Array:
    """The variance that rounding adds to a column with a large offset."""
    return hessian.total * np.square(ROUNDING * hessian.mean[columns])


def _partialled(rows: WeightedRows, columns: Array, absorbed: Array) -> Basis:
    hessian: Any = rows.hessian(DiagonalHessian, rows.sums(DiagonalHessian))
    rests, scatter = _less_effects(hessian, columns, absorbed)

    def products(thetas: Array) -> tuple[Array, Array]:
        product, form = hessian.products(rests @ thetas[:-1])
        return np.vstack([rests.T @ product, np.zeros(thetas.shape[1])]), form

    precision = _PRECISION * np.sqrt(hessian.diagonal[columns]) + np.sqrt(
        _rounding(hessian, columns)
    )
    diagonal = np.maximum(scatter.diagonal(), 0.0)
    left = FullHessian(
        hessian.total, np.zeros(len(columns)), diagonal, scatter, products, precision
    )
    system = DirectSystem(
        left, Penalty(), (np.sqrt(diagonal) > precision) & hessian.varies[columns]
    )
    own_null = _with_constant_columns(system, np.ones(len(columns), bool))
    sizes = np.ones(len(absorbed))
    null = np.zeros((len(rests), own_null.shape[1]))
    constant = np.zeros((len(rests), 1))
    null[columns], constant[-1] = own_null, hessian.total**-0.5
    sizes[columns] = np.where(system.usable, np.sqrt(diagonal), 1.0)
    root = system.inverse_root()
    # The constant stands for the effects' part in the threshold's influence.
    vectors = np.hstack([rests @ root, constant])
    return Basis(vectors, null, sizes, root.shape[1] - system.null.shape[1], False)


def left_out_columns(basis: Basis) -> Array:
    """The columns that are combinations of earlier ones, as R finds them."""
    null, chosen = basis.scaled_null, []
    for j in np.flatnonzero(np.linalg.norm(null, axis=1) > _INVOLVED)[::-1]:
        if (size := np.linalg.norm(null[j])) > _INVOLVED:
            chosen.append(j)
            null = null - np.outer(null @ null[j], null[j]) / size**2
    return np.array(chosen[::-1], np.intp)


def without_columns(theta: Array, basis: Basis, columns: Array) -> Array:
    """The same fit, with 0 for the `left_out_columns`."""
    scaled = basis.null[columns] * basis.sizes[columns, None]
    return theta - basis.null @ np.linalg.lstsq(scaled, theta[columns] * basis.sizes[columns])[0]
