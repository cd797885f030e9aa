"""Solve Newton systems by products with X itself, without forming the Gram matrix.

The method is preconditioned conjugate gradients (Hestenes and Stiefel, 1952). The system's matrix
is a ridge plus the scatter, which is the weighted Gram matrix of the centred columns. With a smooth
penalty, most tables are instead solved by eliminating their largest categorical column: see
`factors.py`.

The duality gap bounds the objective's distance from its minimum, and a gain is a decrease of the
objective. When progress first slows, the solve looks at its total gain. If that exceeds
`Accuracy.exact_below`, this Newton step won't be the last, and the rough solution is returned.
Otherwise the solve goes on until the duality gap is small enough.
"""

from collections.abc import Callable

import numpy as np

from .._kernels.arrays import Array, dot
from .direct import RESOLVED, Accuracy, DirectSystem, System
from .factors import Elimination, FactorSums, can_eliminate, in_border
from .hessian import MatrixFreeHessian
from .penalty import Penalty

Preconditioner = Callable[[Array], Array]
# The duality gap divides by the least curvature, which is assumed and not computed. Every
# combination of sparse columns is taken to be constant, or to have this share of their variance.
_CONVEXITY = 1e-12
# Where the dense columns are nearly collinear, the gap assumes this share of their least eigenvalue
# instead, if that is less than `_CONVEXITY`.
_DENSE_SHARE = 0.01
# The preconditioner inverts a block of this many dense columns, which costs next to nothing.
_BLOCK_COLUMNS = 64
# A column with this many times the median variance is in other units than the rest, and counts as
# dense.
_HEAVY_VARIANCE_RATIO = 1e6
_MOST_GRAM_COLUMNS = 800  # Up to this many active columns, an L1 step forms their Gram matrix.
# A rough solve ends when its latest iteration gains at most this share of the mean iteration's
# gain.
_SLOW_GAIN_SHARE = 0.1
# With collinear columns, conjugate gradients diverge once only rounding error is left. That may be
# so when the gap has fallen to this share of its first value.
_ROUNDED_GAP_SHARE = 1e-18
# A solve ends if its gap has fallen to `_ROUNDED_GAP_SHARE`, and then grows this many times larger.
_REBOUND = 100
MOST_PRODUCTS = 5000  # One solve takes at most this many products with X.
# An elimination's result is refined at most this often. It nearly always needs 1 or 2.
_MOST_REFINEMENTS = 30
# A refinement that leaves more than this share of the gap has reached the level of rounding error.
_STALLED_GAP_SHARE = 0.8
# An elimination's first solve may leave this share of the residual, which is enough for a rough
# one.
_ROUGH_RTOL = 1e-3


class IterativeSystem(System):
    """Solves by conjugate gradients, with a block Jacobi preconditioner.

    The block holds the dense columns of largest variance, and the other columns get a diagonal.
    Dense columns, such as a start and an end time, can be far nearer collinear than sparse ones.

    A table with categorical columns is solved all but exactly by `Elimination`. Products with X
    then only check its result and remove its rounding.
    """

    exact = False
    hessian: MatrixFreeHessian

    def __init__(
        self,
        hessian: MatrixFreeHessian,
        penalty: Penalty,
        usable: Array,
        most_products: int = MOST_PRODUCTS,
        factorise: bool = False,
        resolve_dense: bool = True,
    ) -> None:
        """`factorise` makes the elimination solve directly. Without `resolve_dense` there is no
        dense block, and the duality gap can't prove convergence.
        """
        super().__init__(hessian, penalty, usable)
        self._problem, self._most_products = hessian.rows.problem, most_products
        shape = self._problem.shape

        # The elimination needs sums by level. It can't include the `others`, which are the Hessians
        # of a stream's earlier chunks. The border is the columns outside the large factors.
        sums = None
        if penalty.smooth and not hessian.others and can_eliminate(shape):
            sums = FactorSums.of(hessian.rows, np.flatnonzero(in_border(shape) & usable))

        # The dense columns get a direct system, which shows how nearly collinear they are.
        self._columns, self._block = (
            self._dense_block(sums) if resolve_dense else (np.empty(0, int), None)
        )
        least_eigenvalue = self._block.least if self._block else 1.0
        self._least_share = min(_CONVEXITY, _DENSE_SHARE * least_eigenvalue)
        self._assume_convexity(self._least_share)
        self.unresolved = bool(self._block and self._block.unresolved)

        # Damping is in units of each column's variance. In the dense block that would swamp the
        # weakest direction, so there it is in units of that direction's variance.
        self.damping_units = hessian.diagonal.copy()
        self.damping_units[self._columns] *= least_eigenvalue

        # The elimination works with sums of squares, which lose a nearly collinear direction.
        self._elimination = None
        if sums and least_eigenvalue >= RESOLVED:
            self._elimination = Elimination(hessian, sums, usable, penalty.curvature, factorise)

    @property
    def needed_factorisation(self) -> bool:
        return bool(self._elimination and self._elimination.complement.is_factorised)

    def _dense_block(self, sums: FactorSums | None) -> tuple[Array, DirectSystem | None]:
        """Choose the preconditioner's dense columns, and return them with their direct system."""
        diagonal = self.hessian.diagonal * self.usable
        varying = diagonal[self.usable] if diagonal.any() else np.ones(1)
        middle = len(varying) // 2
        median_variance = np.partition(varying, middle)[middle]
        dense = diagonal > _HEAVY_VARIANCE_RATIO * median_variance
        dense[self._problem.dense_columns] = True
        columns = np.flatnonzero(dense & self.usable)
        if len(columns) < 2:
            return columns[:0], None
        columns = np.sort(columns[np.argsort(diagonal[columns])[-_BLOCK_COLUMNS:]])
        block_sums = sums.of_columns(columns) if sums else None
        return columns, self._direct(columns, Penalty(self.penalty.curvature), block_sums)

    def _direct(self, columns: Array, penalty: Penalty, sums: Array | None = None) -> DirectSystem:
        hessian = self.hessian.restrict(columns, sums)
        rows = self._problem.typical_rows.columns(columns)
        return DirectSystem(hessian, penalty, self.usable[columns], typical_rows=rows)

    def subsystem(self, columns: Array) -> System | None:
        if not 0 < len(columns) <= _MOST_GRAM_COLUMNS:
            return None
        system = self._direct(columns, self.penalty)
        # This system checks the result, so the subsystem may assume no more curvature than it does.
        system.convexity = np.minimum(system.convexity, self.convexity[columns])
        return system

    def without_null_rounding(self, gradient: Array, size: float) -> Array:
        if self._block:
            gradient = gradient.copy()
            gradient[self._columns] = self._block.without_null_rounding(
                gradient[self._columns], size
            )
        return gradient

    def _jacobi(self, free: Array, ridge: Array, damping: float) -> Preconditioner:
        """Return the preconditioner, which inverts the dense block and the rest's diagonal."""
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
        """Solve `(scatter + ridge) · move = rhs`, and return the move and the scatter times it.

        Only a penalty with kinks restricts `free` or asks for `damping`. The elimination serves
        smooth penalties alone, and so needs neither.
        """
        if self._elimination:
            return self._refine(self._elimination, rhs, accuracy)
        return self._conjugate_gradients(rhs, free, damping, accuracy)

    def _refine(
        self, elimination: Elimination, rhs: Array, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Solve by the elimination, and correct the result by iterative refinement.

        Each correction is taken whole, since rounding error along collinear directions would
        mislead a line search.
        """
        move = np.zeros_like(rhs)
        move_product = np.zeros_like(rhs)
        residual = rhs
        lowest_gap = np.inf
        # The elimination measures its error against the columns' variances, and the duality gap
        # against `_least_share` of them.
        limits = np.array([accuracy.of_inner_solve * self._least_share])
        for count in range(_MOST_REFINEMENTS):
            # The duality gap is a square of the residual, so its share is the square of `rtol`.
            rtol = _ROUNDED_GAP_SHARE**0.5 if count else _ROUGH_RTOL
            more = elimination.solve(residual[:, None], limits, rtol)[:, 0]
            move, move_product = move + more, move_product + self.matvec(more)
            residual = (rhs - move_product - self.penalty.curvature * move) * self.usable
            gap = self.gap(residual)
            if (
                gap <= accuracy.of_solve
                or gap > _STALLED_GAP_SHARE * lowest_gap
                or dot(move, rhs) / 2 > accuracy.exact_below
            ):
                break
            lowest_gap = gap
        return move, move_product

    def _conjugate_gradients(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Solve by preconditioned conjugate gradients. Each iteration is one pass over X."""
        ridge = self.penalty.curvature + damping * self.damping_units
        precondition = self._jacobi(free, ridge, damping)
        move = np.zeros_like(rhs)
        move_product = np.zeros_like(rhs)  # the scatter times `move`
        residual = rhs.copy()
        search = precondition(residual)
        least_curvatures = np.where(free, self.convexity, 0.0)
        lowest_gap = self.gap(residual)
        gained = 0.0
        must_be_exact = False
        floor = _ROUNDED_GAP_SHARE * lowest_gap
        for count in range(1, self._most_products + 1):
            product = self.matvec(search)
            change = (product + ridge * search) * free
            descent, curvature = dot(residual, search), dot(search, change)
            if not (descent > 0 and 2 * curvature > dot(search, search * least_curvatures)):
                break  # A curvature of under half the assumed least is only rounding error.
            length = descent / curvature
            move += length * search
            move_product += length * product
            residual -= length * change
            gain = length * descent / 2
            gap = self.gap(residual)
            gained = gained + gain
            lowest_gap = min(lowest_gap, gap)
            if gap <= accuracy.of_solve or (lowest_gap <= floor and gap > _REBOUND * lowest_gap):
                break
            if not must_be_exact and count * gain <= _SLOW_GAIN_SHARE * gained:
                # Progress is slow. Stop, unless this step may have to prove convergence.
                must_be_exact = gained <= accuracy.exact_below
                if not must_be_exact:
                    break
            scaled = precondition(residual)
            search *= dot(residual, scaled) / descent
            search += scaled
        return move, move_product
