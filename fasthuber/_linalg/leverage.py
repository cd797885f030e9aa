"""How much a row's own target decides its fitted value."""

import numpy as np

from .._data.design import Design
from .._kernels.arrays import Array
from .direct import DirectSystem


def whitening(system: DirectSystem, intercept: bool) -> Array:
    """Combinations of the columns and the intercept that the Hessian makes orthonormal."""
    hessian, root = system.hessian, system.inverse_root()
    basis = np.vstack([root, -hessian.mean @ root])
    level = np.zeros((len(basis), int(intercept)))
    level[-1] = hessian.total**-0.5
    return np.hstack([basis, level])


def leverages(X: Design, basis: Array) -> Array:
    """Compute each row's leverage for a unit weight, as its squared length in a whitening basis."""
    out = np.empty(X.n)
    for part in X.chunks(basis.shape[1]):
        whitened = X[part].matmat(basis)
        out[part] = np.einsum("ij,ij->i", whitened, whitened)
    return out
