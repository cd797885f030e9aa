"""Fast robust (Huber-loss) linear regression for very large dense and sparse data."""

from ._data.sampling import AliasTable
from ._solvers.plain.finite_sum import finite_sum_sgd
from ._solvers.plain.functions import gradient, lipschitz, objective
from ._solvers.plain.gradient_descent import gradient_descent
from ._solvers.plain.loop import DivergenceError, Result
from ._solvers.plain.sgd import sgd

__version__ = "0.1.0"
__all__ = [
    "AliasTable",
    "DivergenceError",
    "Result",
    "finite_sum_sgd",
    "gradient",
    "gradient_descent",
    "lipschitz",
    "objective",
    "sgd",
]

# Pickles name a class by its module, and private modules must stay free to move.
for _public in (AliasTable, DivergenceError, Result):
    _public.__module__ = __name__
