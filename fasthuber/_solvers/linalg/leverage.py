"""How much a row's own target decides its fitted value."""

import numpy as np

from ..._data.design import Design, frozen
from ..._kernels import passes
from ..._kernels.jit import Array
from .direct import DirectSystem

_FEW = 0.1  # the share of the rows that is worth a copy


def whitening(system: DirectSystem, intercept: bool) -> Array:
    """Combinations of the columns and the intercept that the Hessian makes orthonormal."""
    hessian, root = system.hessian, system.inverse_root()
    basis = np.vstack([root, -hessian.mean @ root])
    level = np.zeros((len(basis), int(intercept)))
    level[-1] = hessian.total**-0.5
    return np.hstack([basis, level])


def leverages(X: Design, basis: Array) -> Array:
    """For each row, and each unit of its weight."""
    out = np.empty(X.n)
    for part in X.chunks(basis.shape[1]):
        whitened = X[part].matmat(basis)
        out[part] = np.einsum("ij,ij->i", whitened, whitened)
    return out


def high_leverage(X: Design, basis: Array, centre: Array, least: float) -> Array:
    """The rows whose leverage exceeds `least`. Most are ruled out by the triangle inequality."""
    norms = np.sqrt(np.einsum("ij,ij->i", basis[:-1], basis[:-1]))
    bounds = np.empty(X.n)
    passes.weighted_sizes(X.rows, frozen(centre), frozen(norms), bounds)
    room = least**0.5 - np.linalg.norm(basis[-1] + centre @ basis[:-1])
    rows = np.flatnonzero(bounds > room)
    if len(rows) > _FEW * X.n:
        return np.flatnonzero(leverages(X, basis) > least)
    return rows[leverages(X.take(rows), basis) > least] if len(rows) else rows
