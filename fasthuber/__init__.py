"""Fast robust (Huber-loss) linear regression for very large dense and sparse data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._data.sampling import AliasTable
from ._solvers.plain.finite_sum import finite_sum_sgd
from ._solvers.plain.functions import gradient, lipschitz, objective
from ._solvers.plain.gradient_descent import gradient_descent
from ._solvers.plain.loop import DivergenceError, Result
from ._solvers.plain.sgd import sgd

if TYPE_CHECKING:
    from ._estimators.cv import FastHuberRegressorCV
    from ._estimators.path import Path, huber_path
    from ._estimators.regressor import FastHuberRegressor
    from ._estimators.summary import Summary

__version__ = "0.1.0"
__all__ = [
    "AliasTable",
    "DivergenceError",
    "FastHuberRegressor",
    "FastHuberRegressorCV",
    "Path",
    "Result",
    "Summary",
    "finite_sum_sgd",
    "gradient",
    "gradient_descent",
    "huber_path",
    "lipschitz",
    "objective",
    "sgd",
]

# These import scikit-learn, which takes longer than all the rest, so they load on first use.
_LAZY = {
    "FastHuberRegressor": "._estimators.regressor",
    "FastHuberRegressorCV": "._estimators.cv",
    "Path": "._estimators.path",
    "Summary": "._estimators.summary",
    "huber_path": "._estimators.path",
    "compat": ".compat",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(_LAZY[name], __name__)
    return module if name == "compat" else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*__all__, "compat", "__version__"})
