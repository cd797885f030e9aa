"""Run as a script: calls the kernels, and prints what was compiled and its LLVM IR."""

import json
import sys

import numpy as np
import scipy.sparse as sp
from numba.core import event

import fasthuber

rng = np.random.default_rng(0)
X = rng.normal(size=(20_000, 64))
y = X.sum(axis=1)

with event.install_recorder("numba:compile") as recorder:
    values = []
    for data in (X, sp.csr_array(X)):
        values.append(fasthuber.gradient_descent(data, y, step="line_search", epochs=1).objective)
        for settings in (
            {"sampling": "importance"},
            {"sampling": "shuffle", "average": True, "batch_size": 4},
            {"sampling": "uniform", "batch_size": len(y)},
        ):
            values.append(fasthuber.sgd(data, y, epochs=1, random_state=0, **settings).objective)
        for solver in ("newton", "saga", "sdca"):
            model = fasthuber.FastHuberRegressor(alpha=1.0, solver=solver, tol=0.1)
            values.append(model.fit(data[:300], y[:300]).delta_)

compiled = {e.data["dispatcher"] for _, e in recorder.buffer}
kernels = [
    {
        "name": f"{function.py_func.__module__.split('.')[-1]}.{function.py_func.__name__}",
        "signature": str(signature),
        "symbol": result.fndesc.mangled_name,
        "ir": function.inspect_llvm(signature),
    }
    for function in compiled
    if function.py_func.__module__.startswith("fasthuber") and function.stats.cache_path
    for signature, result in function.overloads.items()
]
json.dump({"compiled": len(compiled), "values": values, "kernels": kernels}, sys.stdout)
