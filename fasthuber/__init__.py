"""Fit robust linear regressions (Huber, MM and quantile) to very large dense or sparse data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._data.alias import AliasTable
    from ._data.svmlight.load import iter_svmlight, load_svmlight
    from ._estimators.cv import FastHuberRegressorCV
    from ._estimators.huber import FastHuberRegressor
    from ._estimators.many import Fits, fit_many
    from ._estimators.mm import FastMMRegressor
    from ._estimators.path import Path, huber_path
    from ._estimators.quantile import FastQuantileRegressor
    from ._inference.leverage import LeverageWarning
    from ._inference.summary import Summary, WaldTest
    from ._textbook.finite_sum import finite_sum_sgd
    from ._textbook.functions import gradient, lipschitz, objective
    from ._textbook.gradient_descent import gradient_descent
    from ._textbook.loop import DivergenceError, Result
    from ._textbook.sgd import sgd

__version__ = "0.3.0"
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
    "AliasTable": "._data.alias",
    "iter_svmlight": "._data.svmlight.load",
    "load_svmlight": "._data.svmlight.load",
    "DivergenceError": "._textbook.loop",
    "Result": "._textbook.loop",
    "finite_sum_sgd": "._textbook.finite_sum",
    "gradient": "._textbook.functions",
    "gradient_descent": "._textbook.gradient_descent",
    "lipschitz": "._textbook.functions",
    "objective": "._textbook.functions",
    "sgd": "._textbook.sgd",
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
