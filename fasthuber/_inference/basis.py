"""The inverse Hessian of the reported coefficients, as a whitening basis.

Absorbed effects are partialled out of the reported columns first (Frisch, Waugh and Lovell), by
the solver's own systems. So time and memory grow with rows plus levels.
"""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._kernels.arrays import Array
from .._linalg.direct import DirectSystem
from .._linalg.hessian import DiagonalHessian, FullHessian
from .._linalg.iterative import IterativeSystem
from .._linalg.leverage import whitening
from .._linalg.matrix_free import MatrixFreeHessian, WeightedRows
from .._linalg.penalty import Penalty
from .._linalg.system import Accuracy
from .._solvers.problem import Problem

_SOLVED = 1e-10  # the gap of a partialling solve, over its column's variance
_EXPLAINED = 1e-7  # so what is left of a column is exact to this share of its spread
_INVOLVED = 1e-5  # a column's part in a constant direction, below which it is rounding


class Basis(NamedTuple):
    vectors: Array  # of coefficients and the intercept: a column each, orthonormal in the Hessian
    undetermined: Array  # for each of those coefficients
    rank: int


class _Curvatures(NamedTuple):
    h: Array


def _slice(block: Block, _: Any, h: Array) -> tuple[None, _Curvatures]:
    return None, _Curvatures(h[block.part])


def basis_of(problem: Problem, curvatures: Array, reported: Array, absorbed: Array) -> Basis:
    """`reported` and `absorbed` are masks of columns. Those in neither are held at 0."""
    rows = WeightedRows(problem, problem.map(_slice, curvatures)[1])
    form = DiagonalHessian if absorbed.any() else FullHessian
    hessian: Any = rows.hessian(form, rows.sums(form))
    hessian = hessian if problem.fit_intercept else hessian.without_intercept()
    if absorbed.any():
        return _partialled(hessian, reported, absorbed)
    system = DirectSystem(hessian, Penalty(), reported & hessian.varies)
    idle = np.flatnonzero(reported & ~system.usable)
    sizes = np.sqrt(hessian.diagonal)
    shifts = np.abs(hessian.mean @ system.null) > _INVOLVED * (
        np.abs(hessian.mean) + sizes
    ) @ np.abs(system.null)
    intercept = bool(shifts.any() or hessian.mean[idle].any())
    undetermined = np.append(_involved(system) | (reported & ~system.usable), intercept)
    vectors = whitening(system, problem.fit_intercept)
    return Basis(vectors, undetermined, vectors.shape[1] - system.null.shape[1])


def _involved(system: DirectSystem) -> Array:
    scaled = system.null * np.sqrt(system.hessian.diagonal)[:, None]
    return np.linalg.norm(scaled, axis=1) > _INVOLVED


def _less_level_means(hessian: MatrixFreeHessian, columns: Array, factor: range) -> Array:
    """What one factor leaves of each of `columns`, as coefficients. One pass gives them all."""
    cross = hessian.rows.border(columns, factor)[1]
    counts, rests = cross[:, -1:], np.zeros((len(hessian.mean) + 1, len(columns)))
    np.divide(cross[:, :-1], -counts, out=rests[factor.start : factor.stop], where=counts != 0)
    rests[columns, np.arange(len(columns))], rests[-1] = 1.0, -hessian.rows.problem.centre[columns]
    return rests


def _less_effects(hessian: MatrixFreeHessian, columns: Array, absorbed: Array) -> Array:
    """The same for several factors. Where eliminating one is exact, no solve has more to do."""
    effects = IterativeSystem(hessian, Penalty(), absorbed & hessian.varies, hard=True)
    rests = np.zeros((len(absorbed), len(columns)))
    rests[columns, np.arange(len(columns))] = 1.0

    def with_intercept() -> Array:
        return np.vstack([rests, -hessian.mean @ rests])

    def explained() -> Array:
        product = hessian.rows.products(with_intercept())[0].T
        return (product[:, :-1] - product[:, -1:] * hessian.mean) * effects.usable

    if effects.elimination:
        for k, rhs in enumerate(explained()):
            rests[:, k] -= effects.elimination(rhs)
    for k, rhs in enumerate(explained()):
        goal = _SOLVED * hessian.diagonal[columns[k]]
        if effects.gap(rhs) > goal:
            rests[:, k] -= effects.solve(rhs, effects.usable, 0.0, Accuracy(goal))[0]
    return with_intercept()


def _partialled(hessian: MatrixFreeHessian, reported: Array, absorbed: Array) -> Basis:
    columns = np.flatnonzero(reported)
    first, *others = (f for f in hessian.rows.problem.shape.factors if absorbed[f.start])
    if others:
        rests = _less_effects(hessian, columns, absorbed)
    else:
        rests = _less_level_means(hessian, columns, first)

    def products(few: Array) -> tuple[Array, Array]:
        product, form = hessian.products(rests @ few[:-1])
        return np.vstack([rests.T @ product, np.zeros(few.shape[1])]), form

    scatter = hessian.rows.products(rests)[1]
    precision = _EXPLAINED * np.sqrt(hessian.diagonal[columns])
    diagonal = np.maximum(scatter.diagonal(), 0.0)
    left = FullHessian(
        hessian.total, np.zeros(len(columns)), diagonal, scatter, products, precision
    )
    system = DirectSystem(
        left, Penalty(), (np.sqrt(diagonal) > precision) & hessian.varies[columns]
    )
    undetermined = np.zeros(len(rests), bool)
    undetermined[columns] = _involved(system) | ~system.usable
    root = system.inverse_root()
    return Basis(rests @ root, undetermined, root.shape[1] - system.null.shape[1])
