"""The Schur complement that is left once the largest factor has been eliminated.

With two factors, its sparse block is the Laplacian of a graph, such as firms joined by the workers
who move between them. Conjugate gradients are quick where that graph mixes well. Where it is a
chain they are slow, but then its bandwidth is small, and so is a banded Cholesky factor. So they
run until they have cost as much as the factor would, and then that is computed.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from .._kernels.arrays import Array

MOST_FACTOR_VALUES = 1 << 25  # The sparse block and its factor may each take about 270 MB.
# The sparse block is built in pieces whose mean size is at most that bound divided by this, so
# that a block which is too large is given up soon after it passes the bound.
_PIECES = 4
# One solve takes at most this many iterations. Its caller checks what they have reached.
_MOST_ITERATIONS = 5000
# Factors are collinear, so the diagonal is raised by these shares of what it was before the
# elimination. They lie above the rounding of the sparse block and of the dense one.
_SPARSE_SHIFT, _DENSE_SHIFT = 1e-13, 1e-11
_SHIFT_GROWTH = 100  # If a factorisation fails, the shift grows by this factor.
_SHIFT_TRIALS = 9  # After this many trials the shift is larger than the diagonal itself.
# Costs are counted in values of a sparse matrix-vector product, which take about a nanosecond each.
# This is the cost of an iteration's Python calls.
_ITERATION_OVERHEAD = 100_000
_BUILDING_COST = 15  # Each term of the sparse block costs this much to compute and to order.
_FACTORISING_COST = 0.05  # Each of LAPACK's operations costs this much.


def _with_enough_shift(factorise: Callable[[float], tuple[Array, int]], shift: float) -> Array:
    for _ in range(_SHIFT_TRIALS):
        factor, failed = factorise(shift)
        if not failed:
            return factor
        shift *= _SHIFT_GROWTH
    raise ValueError("The Hessian of the factors is not positive definite")


class DenseComplement:
    """A complement that has only the dense border, and is solved by its Cholesky factor."""

    is_factorised = False  # There is no sparse block that could need it.

    def __init__(self, border: Array, sizes: Array) -> None:
        """`sizes` is the border's diagonal before the elimination."""

        def factorise(shift: float) -> tuple[Array, int]:
            shifted = border.copy()
            np.fill_diagonal(shifted, border.diagonal() + shift * sizes)
            return lapack.dpotrf(shifted.T, overwrite_a=True, clean=False)

        self._factor = _with_enough_shift(factorise, _DENSE_SHIFT) if len(border) else border

    def solve(self, rhs: Array, limits: Array | None = None, rtol: float = 0.0) -> Array:
        """The result is exact, whatever the accuracy that is asked for."""
        return lapack.dpotrs(self._factor, rhs)[0] if len(rhs) else rhs


class Complement:
    """The matrix `[[diag(counts) + pairs − linksᵀ links, coupling], [couplingᵀ, border]]`."""

    def __init__(
        self,
        counts: Array,
        pairs: Any,
        links: Any,
        coupling: Array,
        border: Array,
        border_sizes: Array,
        factorise: bool,
    ) -> None:
        """`border_sizes` is the border's diagonal before the elimination."""
        self._counts, self._pairs, self._links, self._links_t = counts, pairs, links, links.T
        self._coupling, self._border, self._border_sizes = coupling, border, border_sizes
        self._weights = 1 / np.append(counts, border_sizes)
        self._diagonal = (
            np.maximum(counts - np.bincount(links.indices, links.data**2, len(counts)), 0.0)
            + _SPARSE_SHIFT * counts
        )
        self._dense = DenseComplement(border, border_sizes)
        self._band: Array | None = None
        self._iteration_cost = 2 * links.nnz + pairs.nnz + coupling.size + _ITERATION_OVERHEAD
        self._terms = float(np.square(np.diff(links.indptr), dtype=np.float64).sum()) + pairs.nnz
        self._spent = np.inf if factorise else 0.0

    @property
    def is_factorised(self) -> bool:
        return self._band is not None

    def solve(self, rhs: Array, limits: Array, rtol: float) -> Array:
        """All columns of `rhs` together. A column is done when `Σ residual² / diagonal` is within
        its limit, or has fallen to `rtol²` of its first value.
        """
        size = len(self._counts)
        limits = np.maximum(limits, rtol**2 * (self._weights @ np.square(rhs)))
        if not self._should_factorise() and (found := self._iterate(rhs, limits)) is not None:
            return found
        sparse = self._solve_sparse(rhs[:size])
        dense = self._dense.solve(rhs[size:] - self._coupling.T @ sparse)
        return np.vstack([sparse - self._responses @ dense, dense])

    def _iterate(self, rhs: Array, limits: Array) -> Array | None:
        """Conjugate gradients for each column. They give None once a factorisation has paid."""
        size = len(self._counts)
        found = np.zeros(rhs.shape)
        residual = rhs.copy()
        search = np.zeros(rhs.shape)
        before = np.ones(rhs.shape[1])
        for _ in range(_MOST_ITERATIONS):
            unfinished = self._weights @ np.square(residual) > limits
            if not unfinished.any():
                break
            self._spent += self._iteration_cost * rhs.shape[1]
            if self._should_factorise():
                return None
            scaled = np.vstack(
                [residual[:size] / self._diagonal[:, None], self._dense.solve(residual[size:])]
            )
            now = np.einsum("ij,ij->j", residual, scaled)
            search = scaled + search * np.divide(
                now, before, out=np.zeros(len(now)), where=before > 0
            )
            product = self._times(search)
            curvature = np.einsum("ij,ij->j", search, product)
            moving = unfinished & (curvature > 0)
            if not moving.any():
                break
            length = np.divide(now, curvature, out=np.zeros(len(now)), where=moving)
            found += length * search
            residual -= length * product
            before = now * moving
        return found

    def _times(self, vectors: Array) -> Array:
        sparse, dense = vectors[: len(self._counts)], vectors[len(self._counts) :]
        top = ((1 + _SPARSE_SHIFT) * self._counts)[:, None] * sparse + self._coupling @ dense
        top += self._pairs @ sparse - self._links_t @ (self._links @ sparse)
        bottom = self._coupling.T @ sparse + self._border @ dense
        return np.vstack([top, bottom + _DENSE_SHIFT * self._border_sizes[:, None] * dense])

    def _should_factorise(self) -> bool:
        """Factorise once the iterations have cost as much. Return whether there is a factor."""
        if self.is_factorised:
            return True
        size = len(self._counts)
        if self._spent < _BUILDING_COST * self._terms or self._block is None:
            return False
        order, lower, bandwidth = self._ordered
        if (
            size * bandwidth > MOST_FACTOR_VALUES
            or self._spent < _FACTORISING_COST * size * bandwidth**2
        ):
            return False

        def factorise(shift: float) -> tuple[Array, int]:
            band = np.zeros((bandwidth, size), order="F")
            band[lower.row - lower.col, lower.col] = lower.data
            band[0] += (1 + shift) * self._counts[order]
            return lapack.dpbtrf(band, lower=True, overwrite_ab=True)

        self._band = _with_enough_shift(factorise, _SPARSE_SHIFT)
        self._responses = self._solve_sparse(self._coupling)
        self._dense = DenseComplement(
            self._border - self._coupling.T @ self._responses, self._border_sizes
        )
        return True

    @cached_property
    def _block(self) -> Any:
        """The sparse block without its `counts`, or None if it has too many entries.

        Many products can add up to one entry, so the number of entries isn't known beforehand.
        The block is therefore built and counted a few rows at a time.
        """
        links_t, pieces, entries = self._links_t.tocsr(), [], 0
        rows = max(int(len(self._counts) * MOST_FACTOR_VALUES / (_PIECES * self._terms + 1)), 1)
        for start in range(0, len(self._counts), rows):
            part = slice(start, start + rows)
            pieces.append(self._pairs[part] - links_t[part] @ self._links)
            entries += pieces[-1].nnz
            if entries > MOST_FACTOR_VALUES:
                return None
        return sp.vstack(pieces, format="csr")

    @cached_property
    def _ordered(self) -> tuple[Array, Any, int]:
        """The order of the levels, the sparse block's lower triangle in it, and its bandwidth."""
        order = reverse_cuthill_mckee(self._block, symmetric_mode=True)
        places, block = np.argsort(order), self._block.tocoo()
        rows, columns = places[block.row], places[block.col]
        below = rows >= columns
        lower = sp.coo_array((block.data[below], (rows[below], columns[below])), block.shape)
        return order, lower, int((lower.row - lower.col).max(initial=0)) + 1

    def _solve_sparse(self, rhs: Array) -> Array:
        order, out = self._ordered[0], np.empty(rhs.shape)
        if rhs.size:
            out[order] = lapack.dpbtrs(self._band, rhs[order], lower=True)[0]
        return out
