"""Systems solved by preconditioned conjugate gradients, which multiply by X itself."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .direct import DirectSystem
from .elimination import Border, Elimination, layout_of
from .matrix_free import MatrixFreeHessian
from .penalty import Penalty
from .rank import RESOLVED
from .system import Accuracy, System

Preconditioner = Callable[[Array], Array]
_CONVEXITY = 1e-12  # the least share of their variance that sparse columns are taken to combine to
_MARGIN = 0.01  # of the least share that the dense block shows
_BLOCK = 64  # dense columns that block Jacobi takes together
_HEAVY = 1e6  # a column with this many times the median variance is in other units than the rest
_WORKING_SET = 800  # columns up to which an L1 step forms their Gram matrix
_ROUGH = 0.1  # a rough solve ends when its latest gain is this share of the mean gain
_ROUGH_PRODUCTS = 12  # that a rough solve takes, with those of the further steps that it causes
# Where columns are collinear, the residual falls to the rounding of X's sums and then grows again.
# A gap that has fallen to this share, and risen by this factor, is on that way.
_FLOOR, _REBOUND = 1e-18, 100
MOST_PRODUCTS = 5000  # a solve


class _Solution(NamedTuple):
    move: Array
    product: Array
    residual: Array
    finished: bool


class IterativeSystem(System):
    """Dense columns, a start and an end time for example, can be far nearer collinear than sparse
    ones ever are. So the largest are solved together (block Jacobi), and the rest by a diagonal.
    Once that has cost as much as eliminating a factor would, the factor is eliminated.
    That then serves later steps too, until it has again cost as much as a new one. An elimination
    that costs no more than a rough solve is built for every step.
    """

    exact = False
    hessian: MatrixFreeHessian

    def __init__(
        self,
        hessian: MatrixFreeHessian,
        penalty: Penalty,
        usable: Array,
        most: int = MOST_PRODUCTS,
        hard: bool = False,
        earlier: Preconditioner | None = None,
    ) -> None:
        """`hard` eliminates at any cost. `earlier` is an elimination for other curvatures."""
        super().__init__(hessian, penalty, usable)
        self._problem, self._most = hessian.rows.problem, most
        layout = layout_of(self._problem.shape) if penalty.smooth and not hessian.others else None
        at_once = layout and (hard or layout.cost <= _ROUGH_PRODUCTS)
        border = Border.of(hessian, layout, usable) if layout and at_once else None
        self._columns, self._block = self._dense_block(border)
        least = self._block.least if self._block else 1.0
        self._count_on(min(_CONVEXITY, _MARGIN * least))
        self.unresolved = bool(self._block and self._block.unresolved)
        self.damping_units = hessian.diagonal.copy()
        self.damping_units[self._columns] *= least
        self._layout = layout if least >= RESOLVED else None
        self.elimination, self._spent = earlier if self._layout else None, 0
        self._fresh = False  # whether the elimination is of this Hessian
        if self._layout and border:
            self._eliminate(border)

    def _eliminate(self, border: Border) -> None:
        self.elimination = Elimination(self.hessian, border, self.usable, self.penalty.curvature)
        self._fresh = True

    def _dense_block(self, border: Border | None) -> tuple[Array, DirectSystem | None]:
        diagonal = self.hessian.diagonal * self.usable
        varying = diagonal[self.usable] if diagonal.any() else np.ones(1)
        dense = diagonal > _HEAVY * np.partition(varying, len(varying) // 2)[len(varying) // 2]
        dense[self._problem.dense_columns] = True
        columns = np.flatnonzero(dense & self.usable)
        if len(columns) < 2:
            return columns[:0], None
        columns = np.sort(columns[np.argsort(diagonal[columns])[-_BLOCK:]])
        sums = border.sums(columns) if border else None
        return columns, self._direct(columns, Penalty(self.penalty.curvature), sums)

    def _direct(self, columns: Array, penalty: Penalty, sums: Array | None = None) -> DirectSystem:
        hessian, few = (
            self.hessian.restrict(columns, sums),
            self._problem.typical_rows.columns(columns),
        )
        return DirectSystem(hessian, penalty, self.usable[columns], few=few)

    def subsystem(self, columns: Array) -> System | None:
        if not 0 < len(columns) <= _WORKING_SET:
            return None
        few = self._direct(columns, self.penalty)
        few.convexity = np.minimum(few.convexity, self.convexity[columns])  # its gap is judged here
        return few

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
        ridge = self.penalty.curvature + damping * self.damping_units
        found = _Solution(np.zeros_like(rhs), np.zeros_like(rhs), rhs.copy(), False)
        if self._layout and not self._fresh:
            if (most := int(self._layout.cost) - self._spent) > 0:
                cheap = self.elimination or self._jacobi(free, ridge, damping)
                found = self._iterate(found, free, ridge, cheap, accuracy, most)
            if not found.finished:
                self._eliminate(Border.of(self.hessian, self._layout, self.usable))
        if not found.finished:
            precondition = self.elimination or self._jacobi(free, ridge, damping)
            found = self._iterate(found, free, ridge, precondition, accuracy, self._most)
        return found.move, found.product

    def _iterate(
        self,
        start: _Solution,
        free: Array,
        ridge: Array,
        precondition: Preconditioner,
        accuracy: Accuracy,
        most: int,
    ) -> _Solution:
        """Hestenes and Stiefel's method. It changes the arrays of `start`."""
        move, total, residual, _ = start
        search = precondition(residual)
        size, exact = dot(residual, search), False
        gained = dot(move, total + ridge * move) / 2
        least = np.where(free, self.convexity, 0.0)
        lowest = self.gap(residual)
        floor = _FLOOR * lowest
        for count in range(1, most + 1):
            self._spent += 1
            product = self.matvec(search)
            curvature = dot(search, product) + dot(search, ridge * search)
            if not (size > 0 and 2 * curvature > dot(search, search * least)):
                break  # X is flat this way, so the rest is rounding, and following it never ends
            length = size / curvature
            move += length * search
            product *= length
            total += product
            residual -= (product + length * ridge * search) * free
            gained += length * size / 2
            gap = self.gap(residual)
            lowest = min(lowest, gap)
            if gap <= accuracy.goal / 4 or (lowest <= floor and gap > _REBOUND * lowest):
                break
            if not exact and count * length * size / 2 <= _ROUGH * gained:
                exact = gained <= accuracy.finish
                if not exact:
                    break
            scaled, before = precondition(residual), size
            size = dot(residual, scaled)
            search *= size / before
            search += scaled
        else:
            return start
        return start._replace(finished=True)
