"""Newton systems solved by products with X itself: by preconditioned conjugate gradients
(Hestenes and Stiefel, 1952), or by eliminating a factor.
"""

from collections.abc import Callable

import numpy as np

from .._kernels.arrays import Array, dot
from .direct import DirectSystem
from .elimination import Elimination, FactorSums, can_eliminate, in_border
from .matrix_free import MatrixFreeHessian
from .penalty import Penalty
from .rank import RESOLVED
from .system import Accuracy, System

Preconditioner = Callable[[Array], Array]
# The gap assumes that no combination of sparse columns has less than this share of their variance,
# unless it is constant.
_CONVEXITY = 1e-12
_DENSE_SHARE = 0.01  # It counts on this share of the least eigenvalue that the dense columns show.
_BLOCK_COLUMNS = 64  # Block Jacobi takes this many dense columns together.
# A column with this many times the median variance is in other units than the rest, and counts as
# dense.
_HEAVY = 1e6
_MOST_GRAM_COLUMNS = 800  # Up to this many active columns, an L1 step forms their Gram matrix.
_ROUGH = 0.1  # A rough solve ends when its latest iteration gains this share of the mean gain.
# Where columns are collinear, the residual falls to the rounding of X's sums and then grows again.
# A gap that has fallen to this share, and risen by this factor, is on that way.
_FLOOR, _REBOUND = 1e-18, 100
MOST_PRODUCTS = 5000  # One solve takes at most this many products with X.
# An elimination's result is refined at most this often. It nearly always needs 1 or 2.
_MOST_REFINEMENTS = 30
_STALLED = 0.8  # A refinement that leaves more of the gap has reached the level of rounding.
# For a step that is not the last, an elimination may leave this share of the residual.
_ROUGH_RTOL = 1e-3


class IterativeSystem(System):
    """Dense columns, a start and an end time for example, can be far nearer collinear than sparse
    ones ever are. So the largest are solved together (block Jacobi), and the rest by a diagonal.

    A table with factors is solved by `Elimination`. That solves the system
    all but exactly, and the products with X only check its result and remove its rounding.
    """

    exact = False
    hessian: MatrixFreeHessian

    def __init__(
        self,
        hessian: MatrixFreeHessian,
        penalty: Penalty,
        usable: Array,
        most: int = MOST_PRODUCTS,
        factorise: bool = False,
        resolve_dense: bool = True,
    ) -> None:
        """See `Elimination` for `factorise`. A proof needs `resolve_dense`."""
        super().__init__(hessian, penalty, usable)
        self._problem, self._most = hessian.rows.problem, most
        shape, sums = self._problem.shape, None
        if penalty.smooth and not hessian.others and can_eliminate(shape):
            sums = FactorSums.of(hessian.rows, np.flatnonzero(in_border(shape) & usable))
        self._columns, self._block = (
            self._dense_block(sums) if resolve_dense else (np.empty(0, int), None)
        )
        least = self._block.least if self._block else 1.0
        self._least_share = min(_CONVEXITY, _DENSE_SHARE * least)
        self._count_on(self._least_share)
        self.unresolved = bool(self._block and self._block.unresolved)
        self.damping_units = hessian.diagonal.copy()
        self.damping_units[self._columns] *= least
        self._elimination = None
        if sums and least >= RESOLVED:
            self._elimination = Elimination(hessian, sums, usable, penalty.curvature, factorise)

    @property
    def needed_factorisation(self) -> bool:
        return bool(self._elimination and self._elimination.complement.is_factorised)

    def _dense_block(self, sums: FactorSums | None) -> tuple[Array, DirectSystem | None]:
        diagonal = self.hessian.diagonal * self.usable
        varying = diagonal[self.usable] if diagonal.any() else np.ones(1)
        dense = diagonal > _HEAVY * np.partition(varying, len(varying) // 2)[len(varying) // 2]
        dense[self._problem.dense_columns] = True
        columns = np.flatnonzero(dense & self.usable)
        if len(columns) < 2:
            return columns[:0], None
        columns = np.sort(columns[np.argsort(diagonal[columns])[-_BLOCK_COLUMNS:]])
        own_sums = sums.of_columns(columns) if sums else None
        return columns, self._direct(columns, Penalty(self.penalty.curvature), own_sums)

    def _direct(self, columns: Array, penalty: Penalty, sums: Array | None = None) -> DirectSystem:
        hessian, rows = (
            self.hessian.restrict(columns, sums),
            self._problem.typical_rows.columns(columns),
        )
        return DirectSystem(hessian, penalty, self.usable[columns], typical_rows=rows)

    def subsystem(self, columns: Array) -> System | None:
        if not 0 < len(columns) <= _MOST_GRAM_COLUMNS:
            return None
        system = self._direct(columns, self.penalty)
        system.convexity = np.minimum(
            system.convexity, self.convexity[columns]
        )  # Its gap is judged here.
        return system

    def consistent(self, gradient: Array, size: float) -> Array:
        if self._block:
            gradient = gradient.copy()
            gradient[self._columns] = self._block.consistent(gradient[self._columns], size)
        return gradient

    def _jacobi(self, free: Array, ridge: Array, damping: float) -> Preconditioner:
        scales = np.divide(1, self.hessian.diagonal + ridge, out=np.zeros(len(free)), where=free)
        if not self._block:
            return lambda rhs: scales * rhs
        inverse = self._block.inverse(free[self._columns], damping * self._block.least)

        def apply(rhs: Array) -> Array:
            out = scales * rhs
            out[self._columns] = inverse(rhs[self._columns])
            return out

        return apply

    def solve(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        if self._elimination:
            return self._refine(self._elimination, rhs, accuracy)
        return self._conjugate_gradients(rhs, free, damping, accuracy)

    def _refine(
        self, elimination: Elimination, rhs: Array, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Iterative refinement. Rounding along collinear directions would mislead a line search."""
        move, total, residual, lowest = np.zeros_like(rhs), np.zeros_like(rhs), rhs, np.inf
        limits = np.array([accuracy.goal / 8 * self._least_share])
        for count in range(_MOST_REFINEMENTS):
            more = elimination.solve(
                residual[:, None], limits, _FLOOR**0.5 if count else _ROUGH_RTOL
            )[:, 0]
            move, total = move + more, total + self.matvec(more)
            residual = (rhs - total - self.penalty.curvature * move) * self.usable
            gap = self.gap(residual)
            if (
                gap <= accuracy.goal / 4
                or gap > _STALLED * lowest
                or dot(move, rhs) / 2 > accuracy.finish
            ):
                break
            lowest = gap
        return move, total

    def _conjugate_gradients(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Hestenes and Stiefel's method."""
        ridge = self.penalty.curvature + damping * self.damping_units
        precondition = self._jacobi(free, ridge, damping)
        move, total, residual = np.zeros_like(rhs), np.zeros_like(rhs), rhs.copy()
        search, least = precondition(residual), np.where(free, self.convexity, 0.0)
        lowest, gained, must_be_exact = self.gap(residual), 0.0, False
        floor = _FLOOR * lowest
        for count in range(1, self._most + 1):
            product = self.matvec(search)
            change = (product + ridge * search) * free
            descent, curvature = dot(residual, search), dot(search, change)
            if not (descent > 0 and 2 * curvature > dot(search, search * least)):
                break  # X is flat this way, so the rest is rounding, and following it never ends.
            length = descent / curvature
            move += length * search
            total += length * product
            residual -= length * change
            gain, gap = length * descent / 2, self.gap(residual)
            gained, lowest = gained + gain, min(lowest, gap)
            if gap <= accuracy.goal / 4 or (lowest <= floor and gap > _REBOUND * lowest):
                break
            if not must_be_exact and count * gain <= _ROUGH * gained:
                must_be_exact = gained <= accuracy.finish
                if not must_be_exact:
                    break
            scaled = precondition(residual)
            search *= dot(residual, scaled) / descent
            search += scaled
        return move, total
