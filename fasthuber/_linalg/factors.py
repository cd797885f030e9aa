"""Solve with the Gram matrix of a table whose factors have many levels, without forming it.

A row has one level of each factor. So the largest factor's own block of the Gram matrix is
diagonal, and `Elimination` removes it exactly (Gaure, 2013; Correia, 2016). `Complement` solves
what is left. Here a factor is a categorical column, and a Cholesky factor is always called so.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from .._data.blocks import Block, RowState, Shape, outside
from .._data.problem import Problem
from .._kernels.arrays import Array, symmetric
from .direct import RESOLVED, Accuracy
from .hessian import Curvatures, FullHessian, MatrixFreeHessian, WeightedRows
from .iterative import ROUNDED_GAP_SHARE, ConjugateGradients, IterativeSystem
from .penalty import Penalty

# The complement
# --------------
# What is left is a Schur complement. It has a sparse block for the levels of the other large
# factors, and a dense border for the numeric columns, the small factors and the intercept.
#
# With two factors, the sparse block is the Laplacian of a graph, such as firms joined by the
# workers who move between them. Conjugate gradients are quick where that graph mixes well. Where
# it is a chain they are slow, but then its bandwidth is small, and a banded Cholesky factorisation
# is cheap. So conjugate gradients run until they have cost as much as the factorisation would, and
# then the factorisation takes over. A factor that meets everything, such as the week, would ruin
# that bandwidth. It is left out of a first band, which preconditions the iteration.

# The sparse block and its Cholesky factor may each hold this many values, or about 270 MB.
MOST_FACTOR_VALUES = 1 << 25
# The sparse block is built in pieces whose mean size is at most `MOST_FACTOR_VALUES` divided by
# this, so that a block which is too large is given up soon after it passes that bound.
_PIECES = 4
# One solve takes at most this many conjugate-gradient iterations. This is only a generous guard:
# the caller checks the accuracy of the result.
_MOST_ITERATIONS = 5000
# Factors are collinear, so each diagonal entry is raised by a share of what it was before the
# elimination. The shares lie above the rounding errors of the sparse block and of the border.
_SPARSE_SHIFT = 1e-13
_DENSE_SHIFT = 1e-11
# A failed factorisation is tried again with its shift multiplied by this. The step is large so that
# few trials are needed.
_SHIFT_GROWTH = 100
_SHIFT_TRIALS = 9  # After this many trials the shift is larger than the diagonal itself.
# A factor mixes well if one level reaches half of the others in this many steps.
_MIXING_STEPS = 3
_LEAST_ITERATIONS = 10  # Finding out what a factorisation would cost takes about this many.
# The three costs below are in units of the time that a sparse matrix-vector product spends on one
# value, which is about a nanosecond.
_ITERATION_OVERHEAD = 100_000  # The Python calls of one iteration cost this much.
_BUILDING_COST = 15  # Each term of the sparse block costs this much to compute and to order.
_FACTORISING_COST = 0.05  # Each of LAPACK's operations costs this much.


def _with_enough_shift(factorise: Callable[[float], tuple[Array, int]], shift: float) -> Array:
    """Return a Cholesky factor, raising the diagonal's `shift` until `factorise` succeeds."""
    for _ in range(_SHIFT_TRIALS):
        cholesky, failed = factorise(shift)
        if not failed:
            return cholesky
        shift *= _SHIFT_GROWTH
    raise ValueError("The Hessian of the factors is not positive definite")


class DenseComplement:
    """A complement that has only the dense border, and is solved by its Cholesky factor."""

    is_factorised = False  # There is no sparse block that could need it.

    def __init__(self, border: Array, original_diagonal: Array) -> None:
        """Factorise `border`, whose diagonal before the elimination was `original_diagonal`."""

        def factorise(shift: float) -> tuple[Array, int]:
            shifted = border.copy()
            np.fill_diagonal(shifted, border.diagonal() + shift * original_diagonal)
            return lapack.dpotrf(shifted.T, overwrite_a=True, clean=False)

        self._cholesky = _with_enough_shift(factorise, _DENSE_SHIFT) if len(border) else border

    def solve(self, rhs: Array, limits: Array | None = None, rtol: float = 0.0) -> Array:
        """Solve directly, so that `limits` and `rtol` play no part."""
        return lapack.dpotrs(self._cholesky, rhs)[0] if len(rhs) else rhs


class _Band:
    """The sparse block of some levels, which is factorised as a band once that is worthwhile."""

    def __init__(
        self, levels: Array, counts: Array, pairs: sp.csr_array, links: sp.csr_array
    ) -> None:
        """The last three arguments are those of `Complement`."""
        self.is_whole = len(levels) == len(counts)
        if not self.is_whole:
            pairs, links = pairs[levels][:, levels], links[:, levels]
        self._levels, self._counts, self._pairs, self._links = levels, counts, pairs, links
        # Building the block takes this many terms.
        self._terms = float(np.square(np.diff(links.indptr), dtype=np.float64).sum()) + pairs.nnz

    def factorise_within(self, cost: float) -> bool:
        """Factorise the block if that costs no more and fits in memory. Return whether it did."""
        if cost < _BUILDING_COST * self._terms or self._ordered is None:
            return False
        order, lower, bandwidth = self._ordered
        values = len(order) * bandwidth
        if values > MOST_FACTOR_VALUES or cost < _FACTORISING_COST * values * bandwidth:
            return False

        def factorise(shift: float) -> tuple[Array, int]:
            band = np.zeros((bandwidth, len(order)), order="F")
            band[lower.row - lower.col, lower.col] = lower.data
            band[0] += (1 + shift) * self._counts[order]
            return lapack.dpbtrf(band, lower=True, overwrite_ab=True)

        self._order, self._cholesky = order, _with_enough_shift(factorise, _SPARSE_SHIFT)
        return True

    def solve(self, rhs: Array, out: Array) -> None:
        """Write the solution for these levels to their rows of `out`."""
        out[self._order] = lapack.dpbtrs(self._cholesky, rhs[self._order], lower=True)[0]

    def _block(self) -> "sp.csr_array | None":
        """Build the block without its `counts`, or return None if it has too many entries.

        Many products can add up to one entry, so the number of entries isn't known beforehand.
        The block is therefore built and counted a few rows at a time.
        """
        links_t, size = self._links.T.tocsr(), len(self._levels)
        pieces = []
        entries = 0
        rows = max(int(size * MOST_FACTOR_VALUES / (_PIECES * self._terms + 1)), 1)
        for start in range(0, size, rows):
            part = slice(start, start + rows)
            pieces.append(self._pairs[part] - links_t[part] @ self._links)
            entries += pieces[-1].nnz
            if entries > MOST_FACTOR_VALUES:
                return None
        return sp.vstack(pieces, format="csr")

    @cached_property
    def _ordered(self) -> tuple[Array, sp.coo_array, int] | None:
        """Order the levels for a small bandwidth, by the reverse Cuthill–McKee method.

        Return the order, the block's lower triangle in that order, and its bandwidth.
        """
        if (block := self._block()) is None:
            return None
        order = reverse_cuthill_mckee(block, symmetric_mode=True)
        places, block = np.argsort(order), block.tocoo()
        rows, columns = places[block.row], places[block.col]
        below = rows >= columns
        lower = sp.coo_array((block.data[below], (rows[below], columns[below])), block.shape)
        return self._levels[order], lower, int((lower.row - lower.col).max(initial=0)) + 1


class Complement:
    """Solves with `[[diag(counts) + pairs − linksᵀ links, coupling], [couplingᵀ, border]]`.

    The top left is the sparse block, with a row for each level of the remaining large factors.
    `factors` numbers each level's factor, `counts` holds its total weight plus the ridge, and
    `pairs` the weight that levels of two such factors share. `links` holds the weight that they
    share with each eliminated level, divided by the root of that level's count. `border` is the
    dense columns' block, and `coupling` their products with the levels, both after the elimination.
    """

    def __init__(
        self,
        factors: Array,
        counts: Array,
        pairs: sp.csr_array,
        links: sp.csr_array,
        coupling: Array,
        border: Array,
        original_diagonal: Array,
        factorise: bool,
    ) -> None:
        """`original_diagonal` is the border's diagonal before the elimination. With `factorise`,
        the sparse block is factorised at the first solve, if it is small enough.
        """
        self._factors, self._counts = factors, counts
        self._pairs = pairs
        self._links, self._links_t = links, links.T
        self._coupling = coupling
        self._border = border
        self._original_diagonal = original_diagonal
        # `solve` measures a residual with these weights.
        self._residual_weights = 1 / np.append(counts, original_diagonal)
        # The sparse block's diagonal is its preconditioner.
        self._diagonal = (
            np.maximum(counts - np.bincount(links.indices, links.data**2, len(counts)), 0.0)
            + _SPARSE_SHIFT * counts
        )
        self._dense = DenseComplement(border, original_diagonal)
        self._band: _Band | None = None
        self._iteration_cost = 2 * links.nnz + pairs.nnz + coupling.size + _ITERATION_OVERHEAD
        # This is the cost of all iterations so far. Infinity makes any factorisation worthwhile.
        self._spent = np.inf if factorise else 0.0

    @property
    def is_factorised(self) -> bool:
        return self._band is not None

    def solve(self, rhs: Array, limits: Array, rtol: float) -> Array:
        """Solve for all columns of `rhs` together.

        A column is done when `Σ residual² / diagonal`, for the diagonal before the elimination, is
        within its entry of `limits`, or has fallen to `rtol²` of its first value.
        """
        size = len(self._counts)
        limits = np.maximum(limits, rtol**2 * (self._residual_weights @ np.square(rhs)))
        self._factorise_if_worthwhile()
        while not (self._band and self._band.is_whole):
            found = self._iterate(rhs, limits)
            if found is not None:
                return found
        # The sparse block is factorised: eliminate it, solve for the border, and substitute back.
        sparse = self._solve_sparse(rhs[:size])
        dense = self._dense.solve(rhs[size:] - self._coupling.T @ sparse)
        return np.vstack([sparse - self._responses @ dense, dense])

    def _iterate(self, rhs: Array, limits: Array) -> Array | None:
        """Run conjugate gradients. Return None if a band was factorised on the way."""
        size = len(self._counts)

        def precondition(residual: Array) -> Array:
            sparse, dense = self._solve_sparse(residual[:size]), self._dense.solve(residual[size:])
            return np.vstack([sparse, dense])

        method = ConjugateGradients(self._times, precondition, rhs)
        for _ in range(_MOST_ITERATIONS):
            unfinished = self._residual_weights @ np.square(method.residual) > limits
            if not unfinished.any():
                break
            self._spent += self._iteration_cost * rhs.shape[1]
            if self._factorise_if_worthwhile():
                return None
            if not method.step(unfinished).any():
                break
        return method.solution

    def _times(self, vectors: Array) -> Array:
        """Multiply `vectors` by the complement, with its diagonal shifted."""
        sparse, dense = vectors[: len(self._counts)], vectors[len(self._counts) :]
        top = ((1 + _SPARSE_SHIFT) * self._counts)[:, None] * sparse + self._coupling @ dense
        top += self._pairs @ sparse - self._links_t @ (self._links @ sparse)
        bottom = self._coupling.T @ sparse + self._border @ dense
        return np.vstack([top, bottom + _DENSE_SHIFT * self._original_diagonal[:, None] * dense])

    def _factorise_if_worthwhile(self) -> bool:
        """Factorise the next band if the iterations have cost as much, and say whether it did."""
        if self._spent < _LEAST_ITERATIONS * self._iteration_cost or not self._next_bands:
            return False
        if not self._next_bands[0].factorise_within(self._spent):
            return False
        self._band, self._spent = self._next_bands.pop(0), 0.0
        if self._band.is_whole:  # Eliminate the sparse block from the border too.
            self._responses = self._solve_sparse(self._coupling)
            self._dense = DenseComplement(
                self._border - self._coupling.T @ self._responses, self._original_diagonal
            )
        return True

    @cached_property
    def _next_bands(self) -> list[_Band]:
        """The band of the factors that mix poorly, if only some do, and then that of all."""
        is_poor = np.zeros(len(self._counts), bool)
        for factor in np.unique(self._factors) if np.ptp(self._factors) else ():
            own = self._factors == factor
            reached = np.arange(len(own)) == np.argmax(own * self._diagonal)
            for _ in range(_MIXING_STEPS):
                reached = own & (self._links_t @ (self._links @ (1.0 * reached)) > 0)
            is_poor[own] = 2 * reached.sum() < own.sum()
        choices = [np.flatnonzero(is_poor)] if 0 < is_poor.sum() < len(is_poor) else []
        choices.append(np.arange(len(is_poor)))
        return [_Band(levels, self._counts, self._pairs, self._links) for levels in choices]

    def _solve_sparse(self, rhs: Array) -> Array:
        """Solve with the sparse block alone: by the band's Cholesky factor, or by the diagonal."""
        out = rhs / self._diagonal[:, None]
        if self._band and rhs.size:
            self._band.solve(rhs, out)
        return out


# The table of levels
# -------------------
# A cell is a pair of levels from two large factors, and holds the weight of the rows that have
# both. The cells are the off-diagonal entries of the Gram matrix of those factors' columns.


class _Cells(NamedTuple):
    """The cells of a sparse table that a block's rows fall in. They never change during a fit."""

    of_rows: list[Array]  # `[k][i]` is the cell of row `i` for the `k`-th pair of factors.
    # The other fields give the table's structure in CSR form, and its number of columns.
    indices: Array
    indptr: Array
    width: int

    def table(self, weights: Array) -> sp.csr_array:
        """Add up the rows' weights in each cell, as a CSR matrix."""
        sums = sum(np.bincount(cells, weights, len(self.indices)) for cells in self.of_rows)
        return sp.csr_array((sums, self.indices, self.indptr), (len(self.indptr) - 1, self.width))


def _find_cells(block: Block, factors: list[range]) -> tuple[None, _Cells]:
    """Find the cells that each of a block's rows falls in.

    The table's rows are the levels of all the factors. Its columns are those of all but the first.
    """
    codes = block.X.codes()
    starts = np.cumsum([0, *map(len, factors)])
    height, width = int(starts[-1]), int(starts[-1] - starts[1])
    # For each factor, find where each row's level lies among the table's rows.
    places = [
        codes[:, block.X.factors.index(factor)].astype(np.int64) + (start - factor.start)
        for factor, start in zip(factors, starts, strict=False)
    ]
    # A key is a cell's position in the flattened table, so sorted keys are in CSR order.
    index_type = np.int32 if len(codes) * len(factors) ** 2 < 2**32 else np.int64
    of_rows: list[Array] = []
    indices, lengths, count = [], np.zeros(height, np.int64), 0
    for k, first in enumerate(places[:-1]):
        keys = [first * width + (second - starts[1]) for second in places[k + 1 :]]
        cells, inverse = np.unique(np.concatenate(keys), return_inverse=True)
        of_rows.extend((inverse + count).astype(index_type).reshape(len(keys), -1))
        indices.append((cells % width).astype(index_type))
        lengths += np.bincount(cells // width, minlength=height)
        count += len(cells)
    indptr = np.append(0, np.cumsum(lengths)).astype(index_type)
    return None, _Cells(of_rows, np.concatenate(indices), indptr, width)


def _sum_of_tables(tables: list[sp.csr_array]) -> sp.csr_array:
    """Add up sparse tables by halves, since each addition copies all the cells so far."""
    if len(tables) < 2:
        return tables[0]
    half = len(tables) // 2
    return _sum_of_tables(tables[:half]) + _sum_of_tables(tables[half:])


def _cells(problem: Problem) -> RowState:
    return problem.blocks.map(_find_cells, problem.shape.large_factors)[1]


def _crosstab(block: Block, curvatures: Curvatures, cells: _Cells) -> list[sp.csr_array]:
    return [cells.table(block.weights * curvatures.h)]


# The elimination
# ---------------

_MOST_BORDER = 1024  # With more columns in the border, its products would cost more than they save.
_ROUGH_RTOL = 1e-3  # A first solve may leave this share of the residual, which a rough one allows.


def _in_border(shape: Shape) -> Array:
    return outside(shape.large_factors, shape.d)


def can_eliminate(shape: Shape) -> bool:
    return bool(shape.factors) and _in_border(shape).sum() <= _MOST_BORDER


class FactorSums(NamedTuple):
    """The Gram matrix in pieces, about the problem's centre."""

    columns: Array  # the columns of the border, before the intercept
    levels: Array  # the levels of the large factors, beginning with the largest
    gram: Array  # the upper triangle of the border's own block
    cross: Array  # the products of each level with the border
    # the products of each level with those of later factors, or None for one factor
    crosstab: sp.csr_array

    @classmethod
    def of(cls, rows: WeightedRows, usable: Array) -> "FactorSums":
        columns = np.flatnonzero(_in_border(rows.problem.shape) & usable)
        factors = rows.problem.shape.large_factors
        levels = np.concatenate([np.arange(f.start, f.stop) for f in factors])
        crosstab = None
        if len(factors) > 1:
            cells = rows.problem.cached(_cells)
            crosstab = _sum_of_tables(rows.problem.sum(_crosstab, rows.curvatures, cells))
        return cls(columns, levels, *rows.border(columns, levels), crosstab)

    def of_columns(self, columns: Array) -> Array | None:
        """`FullHessian.sums` of a few columns, if the border has them all."""
        places = np.append(self.columns.searchsorted(columns), -1)
        if not np.array_equal(np.append(self.columns, -1)[places[:-1]], columns):
            return None
        return self.gram[places[:, None], places]


class Elimination:
    def __init__(
        self,
        hessian: MatrixFreeHessian,
        sums: FactorSums,
        usable: Array,
        ridge: float,
        factorise: bool = False,
    ) -> None:
        """The `sums` are overwritten, because a copy could be large. Say `factorise` if iteration
        on a like matrix has proved too slow.
        """
        columns, levels, gram, cross, crosstab = sums
        counts = cross[:, -1] + ridge
        if not hessian.intercept:  # Undo the centring, and drop the intercept.
            centre = hessian.rows.problem.centre[columns]
            half = np.outer(centre, gram[:-1, -1] + gram[-1, -1] / 2 * centre)
            gram = gram[:-1, :-1] + half + half.T
            cross = cross[:, :-1] + cross[:, -1:] * centre
        gram[np.diag_indices(len(columns))] += ridge

        size = len(levels) - (0 if crosstab is None else crosstab.shape[1])
        others = np.flatnonzero(usable[levels[size:]])
        self._largest = slice(levels[0], levels[0] + size)
        self._rest = np.append(levels[size + others], columns)
        # Each of the largest factor's levels is scaled so that its own entry becomes 1.
        inverse = np.divide(1, counts[:size], out=np.zeros(size), where=usable[self._largest])
        self._scales = np.sqrt(inverse)[:, None]
        self._dense = cross[:size]
        self._dense *= self._scales
        border = symmetric(gram - hessian.rows.problem.kernels.table_gram(self._dense))
        self.complement: Complement | DenseComplement
        if not len(others):
            self._sparse: Any = np.empty((size, 0))
            self._sparse_t = self._sparse.T
            self.complement = DenseComplement(border, gram.diagonal())
            return

        crosstab = crosstab if len(others) == crosstab.shape[1] else crosstab[:, others]
        self._sparse, pairs = crosstab[:size], crosstab[size + others]
        self._sparse.data *= np.repeat(self._scales, np.diff(self._sparse.indptr))
        self._sparse_t = self._sparse.T
        starts = [factor.start for factor in hessian.rows.problem.shape.factors]
        self.complement = Complement(
            np.searchsorted(starts, levels[size + others], side="right"),
            counts[size + others],
            pairs + pairs.T,
            self._sparse,
            cross[size + others] - self._sparse_t @ self._dense,
            border,
            gram.diagonal(),
            factorise,
        )

    def solve(self, rhs: Array, limits: Array, rtol: float = 0.0) -> Array:
        """For each column of `rhs`. See `Complement.solve` for the accuracy."""
        sparse_size = self._sparse.shape[1]
        first = rhs[self._largest] * self._scales
        reduced = -np.vstack([self._sparse_t @ first, self._dense.T @ first])
        reduced[: len(self._rest)] += rhs[self._rest]  # The intercept's own entry is 0.
        rest = self.complement.solve(reduced, limits, rtol)
        first -= self._dense @ rest[sparse_size:]
        if sparse_size:
            first -= self._sparse @ rest[:sparse_size]
        out = np.zeros(rhs.shape)
        out[self._rest], out[self._largest] = rest[: len(self._rest)], first * self._scales
        return out


class FactorSystem(IterativeSystem):
    """Solves all but exactly by `Elimination`. Products with X then only remove its rounding."""

    def __init__(
        self,
        hessian: MatrixFreeHessian,
        penalty: Penalty,
        usable: Array,
        most_products: int,
        factorise: bool,
    ) -> None:
        self._sums = FactorSums.of(hessian.rows, usable)
        super().__init__(hessian, penalty, usable, most_products)
        # The elimination works with sums of squares, which lose a nearly collinear direction.
        self._elimination = None
        if self._least_eigenvalue >= RESOLVED:
            self._elimination = Elimination(
                hessian, self._sums, usable, penalty.curvature, factorise
            )

    @property
    def needed_factorisation(self) -> bool:
        return bool(self._elimination and self._elimination.complement.is_factorised)

    def _restricted(self, columns: Array) -> FullHessian:
        return self.hessian.restrict(columns, self._sums.of_columns(columns))

    def solve(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        if not (elimination := self._elimination):
            return super().solve(rhs, free, damping, accuracy)
        # The elimination measures its error against the columns' variances, and the duality gap
        # against a share of them. The gap is a square of the residual.
        limits = np.array([accuracy.of_inner_solve * self._least_share])

        def inverse(residual: Array) -> Array:
            is_first_solve = residual is rhs
            rtol = _ROUGH_RTOL if is_first_solve else ROUNDED_GAP_SHARE**0.5
            return elimination.solve(residual[:, None], limits, rtol)[:, 0]

        return self._refined(inverse, rhs, free, accuracy)
