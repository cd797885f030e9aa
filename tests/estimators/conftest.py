import functools

import pytest

from fasthuber import FastHuberRegressor

# SGD is rough by design. SDCA needs a penalty: this one moves no result that is tested.
_SOLVERS = {
    "auto": {},
    "newton": {},
    "saga": {},
    "sdca": {"alpha": 1e-30},
    "sgd": {"tol": 1e-3},
}


@pytest.fixture(params=list(_SOLVERS))
def make(request):
    """`FastHuberRegressor` with each solver. `make.error` is what its `tol` allows a prediction."""
    options = _SOLVERS[request.param]
    factory = functools.partial(FastHuberRegressor, solver=request.param, **options)
    factory.error = 10 * options.get("tol", 1e-6) ** 0.5
    return factory
