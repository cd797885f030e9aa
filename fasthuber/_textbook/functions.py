"""Compute the L2-penalised Huber objective, its gradient and its Lipschitz constants."""

from typing import Any

import numpy as np

from .._data import options
from .._data.design import Design
from .._data.inputs import (
    LARGEST,
    Data,
    as_data,
    as_matrix,
    as_vector,
    as_weights,
    check_indexes,
)
from .._data.pool import Pool
from .._kernels.arrays import Array, frozen
from .._kernels.loss import Huber


class Objective:
    """The L2-penalised objective over `theta`, which is the coefficients and then the intercept."""

    def __init__(self, data: Data, delta: float, alpha: float, pool: Pool) -> None:
        self.X, self.y, self.pool = data.X, data.y, pool
        self.delta = options.number("delta", delta)
        self.loss = Huber(-self.delta, self.delta)
        self.alpha = options.number("alpha", alpha, include_low=True, high=LARGEST)
        self.weights = relative_weights(data.weights)
        self._parts = self.X.parts()
        self._ones = frozen(np.ones(max(part.stop - part.start for part in self._parts)))

    def _mean(self, function: Any, theta: Array) -> Any:
        """Sum `function(block, residuals, weights)` over the blocks, and divide by `n`."""
        at_origin = not theta[:-1].any()

        def run(part: slice) -> Any:
            block = self.X[part]
            r = np.full(block.n, theta[-1]) if at_origin else block.matvec(theta[:-1], theta[-1])
            r -= self.y[part]
            weights = self._ones[: block.n] if self.weights is None else self.weights[part]
            return function(block, r, weights)

        return sum(self.pool.map(run, self._parts)) / self.X.n

    def value(self, theta: Array) -> float:
        value = self._mean(
            lambda _, r, weights: self.X.kernels.total_loss(self.loss, weights, r), theta
        )
        return float(value + self.alpha / 2 * np.square(theta[:-1]).sum() if self.alpha else value)

    def gradient(self, theta: Array) -> Array:
        def block_gradient(block: Design, r: Array, weights: Array) -> Array:
            return block.rmatvec(weights * self.loss.derivative(r))

        return self._mean(block_gradient, theta) + self.alpha * np.append(theta[:-1], 0.0)

    def difference(self, theta: Array, move: Array) -> float:
        """Return the objective's change from `theta` to `theta + move`.

        It is taken row by row, so that no gross outlier rounds it away.
        """

        def block_difference(block: Design, r: Array, weights: Array) -> float:
            change = block.matvec(move[:-1], move[-1])
            return block.kernels.total_difference(self.loss, weights, r, change)

        penalty = (move * (theta + move / 2))[:-1].sum() if self.alpha else 0.0
        return float(self._mean(block_difference, theta) + self.alpha * penalty)

    def start(self, w0: Any) -> Array:
        """Return the first theta: the coefficients `w0` or zeros, and an intercept of 0."""
        d = self.X.d
        return np.zeros(d + 1) if w0 is None else np.append(as_vector(w0, "w0", d, "column"), 0.0)


def relative_weights(weights: Array | None) -> Array | None:
    """Rescale the weights to a mean of 1."""
    return None if weights is None else frozen(weights / weights.sum() * len(weights))


def row_constants(X: Design, weights: Array | None, fit_intercept: bool, pool: Pool) -> Array:
    """Return the Lipschitz constant of each row's gradient. `weights` must have a mean of 1."""
    constants = np.concatenate(list(pool.map(lambda part: X[part].squared_norms(), X.parts())))
    if options.flag("fit_intercept", fit_intercept):
        constants += 1.0
    if weights is not None:
        constants *= weights
    return constants


def _objective_and_theta(
    X: Any, y: Any, coef: Any, intercept: float, weights: Any, delta: float, alpha: float
) -> Any:
    """Check a caller's arguments, and return the objective and the point to evaluate it at."""
    data = as_data(X, y, weights, Pool())
    intercept = options.number("intercept", intercept, low=-LARGEST, high=LARGEST)
    theta = np.append(as_vector(coef, "coef", data.X.d, "column"), intercept)
    return Objective(data, delta, alpha, Pool()), theta


def objective(
    X: Any,
    y: Any,
    coef: Any,
    intercept: float = 0.0,
    *,
    delta: float = 1.0,
    alpha: float = 0.0,
    sample_weight: Any = None,
) -> float:
    """The weighted mean Huber loss of `X @ coef + intercept − y`, plus `alpha/2 · ‖coef‖²`.

    Parameters
    ----------
    X : array, frame or sparse matrix of shape (n, d)
        The features.
    y : array-like of shape (n,)
        The targets.
    coef : array-like of shape (d,)
        The coefficients.
    intercept : float
        The intercept, which is not penalised.
    delta : float
        The residual at which the loss turns from quadratic to linear.
    alpha : float
        The strength of the L2 penalty.
    sample_weight : array-like of shape (n,), optional
        Frequencies of the rows.

    Examples
    --------
    >>> objective([[1.0], [1.0]], [0.5, 3.0], [0.0])
    1.3125
    """
    function, theta = _objective_and_theta(X, y, coef, intercept, sample_weight, delta, alpha)
    return function.value(theta)


def gradient(
    X: Any,
    y: Any,
    coef: Any,
    intercept: float = 0.0,
    *,
    delta: float = 1.0,
    alpha: float = 0.0,
    sample_weight: Any = None,
) -> tuple[Array, float]:
    """The gradient of `objective`, with the same arguments: for `coef`, and for the intercept.

    Examples
    --------
    >>> gradient([[2.0], [2.0]], [0.5, 3.0], [0.0])
    (array([-1.5]), -0.75)
    """
    function, theta = _objective_and_theta(X, y, coef, intercept, sample_weight, delta, alpha)
    both = function.gradient(theta)
    return both[:-1], float(both[-1])


def lipschitz(X: Any, *, fit_intercept: bool = False, sample_weight: Any = None) -> Array:
    """The Lipschitz constant Lᵢ of each row's gradient: `‖xᵢ‖²` times its relative weight.

    Parameters
    ----------
    X : array, frame or sparse matrix of shape (n, d)
        The features.
    fit_intercept : bool
        Whether to add 1 to each `‖xᵢ‖²`.
    sample_weight : array-like of shape (n,), optional
        Frequencies `s` of the rows. Row `i` counts `n sᵢ / Σs` times.

    Examples
    --------
    >>> lipschitz([[3.0, 4.0], [1.0, 0.0]])
    array([25.,  1.])
    """
    matrix = as_matrix(X, Pool())
    weights = None
    if sample_weight is not None:
        weights = as_weights(sample_weight, "sample_weight", matrix.n)
        if not weights.any():
            raise ValueError("sample_weight is zero in every row")
        check_indexes(X=X, sample_weight=sample_weight)
    return row_constants(matrix, relative_weights(weights), fit_intercept, Pool())
