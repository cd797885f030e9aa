"""Minimise a sum that the caller defines, by stochastic gradient descent."""

from typing import Any

import numpy as np

from .._data import options
from .._data.alias import AliasTable, check_sampling
from .._data.inputs import as_vector, as_weights
from .._data.sampling import Sampler, sampler_for
from .._kernels.arrays import Array
from .._kernels.compiled.finite_sum import Gradient, loop_for
from .loop import Callback, Loop, Method, Result

# A kernel call takes at most this many terms and values, so that Ctrl-C acts quickly.
_BLOCK_TERMS, _BLOCK_VALUES = 1024, 1 << 22


class _FiniteSum(Method):
    def __init__(self, gradient: Gradient, sampler: Sampler, batch: int, w: Array) -> None:
        self.gradient, self.sampler, self.w = gradient, sampler, w
        self.n, self.batch = sampler.n, min(batch, sampler.n)
        self.block = max(1, min(_BLOCK_TERMS, _BLOCK_VALUES // len(w)) // self.batch)
        self.factors = sampler.factors()  # They multiply the gradients, to undo unequal chances.

    def start_epoch(self) -> None:
        self.sampler.next_epoch()

    def advance(self, start: int, stop: int, steps: Array) -> None:
        rows = self.sampler.rows(start, stop)
        run = loop_for(self.gradient)
        # The loop returns the first term whose gradient has the wrong length, or else -1.
        bad_term = run(self.gradient, self.factors, rows, steps, self.batch, self.w)
        if bad_term >= 0:
            raise ValueError(f"gradient(w, {bad_term}) must return {len(self.w)} values, as w0 has")

    def point(self) -> Array:
        return np.append(self.w, 0.0)


def _vectors_only(gradient: Gradient) -> Gradient:
    """Wrap `gradient` so that a result that isn't a vector is empty, and so is refused."""

    def checked(w: Array, i: int) -> Array:
        part = np.asarray(gradient(w, i))
        return part if part.ndim == 1 else np.empty(0)

    return checked


def finite_sum_sgd(
    gradient: Gradient,
    lipschitz: Any,
    w0: Any,
    *,
    sampling: str | AliasTable = "importance",
    batch_size: int = 1,
    step: float | None = None,
    schedule: str = "linear",
    epochs: int = 10,
    random_state: Any = None,
    record_every: float | None = None,
    callback: Callback | None = None,
) -> Result:
    """Minimise the mean of any smooth functions `fᵢ` by the iteration of `sgd`.

    The options are those of `sgd`.

    Parameters
    ----------
    gradient : callable
        `gradient(w, i)` returns `∇fᵢ(w)` and leaves `w` as it is. A Numba function runs in a
        compiled loop; a Python one works too.
    lipschitz : array-like of shape (n,)
        The Lipschitz constant of each `∇fᵢ`.
    w0 : array-like of shape (d,)
        The first point.

    Examples
    --------
    >>> result = finite_sum_sgd(lambda w, i: w - i, [1, 1, 1], [0.0], sampling="cyclic",
    ...                         schedule="inverse")
    >>> result.coef.round(6)
    array([1.])
    """
    loop = Loop(step, schedule, epochs, record_every, callback)
    if not callable(gradient):
        raise TypeError(f"gradient must be callable, got {gradient!r}")
    constants = as_weights(lipschitz, "lipschitz", None)
    w = as_vector(w0, "w0", None, "position").copy()
    sampler = sampler_for(check_sampling(sampling), constants, options.seed(random_state))
    if not hasattr(gradient, "py_func"):  # Numba checks the types of its own functions
        gradient = _vectors_only(gradient)
    method = _FiniteSum(gradient, sampler, options.count("batch_size", batch_size), w)
    method.smoothness = float(constants.mean())
    if sampling in ("importance", "tiled") and not constants.any():  # No term may be drawn.
        method.factors[:] = 0.0
    return loop.run(method)
