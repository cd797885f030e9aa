"""Fit robust linear regressions (Huber, MM and quantile) to very large dense or sparse data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._data.svmlight import iter_svmlight, load_svmlight
    from ._estimators.cv import FastHuberRegressorCV
    from ._estimators.huber import FastHuberRegressor
    from ._estimators.many import Fits, fit_many
    from ._estimators.mm import FastMMRegressor
    from ._estimators.path import Path, huber_path
    from ._estimators.quantile import FastQuantileRegressor
    from ._inference.leverage import LeverageWarning
    from ._inference.summary import Summary, WaldTest
    from ._stochastic.samplers import AliasTable
    from ._stochastic.sgd import finite_sum_sgd, sgd
    from ._stochastic.textbook import (
        DivergenceError,
        Result,
        gradient,
        gradient_descent,
        lipschitz,
        objective,
    )

__version__ = "0.4.1"
__all__ = [
    "AliasTable",
    "DivergenceError",
    "FastHuberRegressor",
    "FastHuberRegressorCV",
    "FastMMRegressor",
    "FastQuantileRegressor",
    "Fits",
    "LeverageWarning",
    "Path",
    "Result",
    "Summary",
    "WaldTest",
    "finite_sum_sgd",
    "fit_many",
    "gradient",
    "gradient_descent",
    "huber_path",
    "iter_svmlight",
    "lipschitz",
    "load_svmlight",
    "objective",
    "sgd",
]

# This maps each public name to its module, which is imported on first use. So a program imports
# Numba or scikit-learn only if it needs them.
_LAZY = {
    "AliasTable": "._stochastic.samplers",
    "iter_svmlight": "._data.svmlight",
    "load_svmlight": "._data.svmlight",
    "DivergenceError": "._stochastic.textbook",
    "Result": "._stochastic.textbook",
    "finite_sum_sgd": "._stochastic.sgd",
    "gradient": "._stochastic.textbook",
    "gradient_descent": "._stochastic.textbook",
    "lipschitz": "._stochastic.textbook",
    "objective": "._stochastic.textbook",
    "sgd": "._stochastic.sgd",
    "FastHuberRegressor": "._estimators.huber",
    "FastHuberRegressorCV": "._estimators.cv",
    "FastMMRegressor": "._estimators.mm",
    "FastQuantileRegressor": "._estimators.quantile",
    "Fits": "._estimators.many",
    "LeverageWarning": "._inference.leverage",
    "Path": "._estimators.path",
    "Summary": "._inference.summary",
    "WaldTest": "._inference.summary",
    "fit_many": "._estimators.many",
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
