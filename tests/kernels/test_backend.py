"""Which code runs: small jobs and predictions never import Numba, and large jobs compile."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fasthuber

SMALL_JOBS = """
import pickle, sys, warnings
import numpy as np, pandas as pd, scipy.sparse as sp
import fasthuber as fh
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
X = rng.normal(size=(2500, 4))
y = X.sum(axis=1) + rng.standard_t(3, 2500)
table = pd.DataFrame(X, columns=list("abcd")).assign(
    g=pd.Categorical(rng.integers(5, size=2500)), h=pd.Categorical(rng.integers(900, size=2500))
)
for data in X, sp.csr_array(X), table.drop(columns="h"):
    for kind in fh.FastHuberRegressor, fh.FastQuantileRegressor, fh.FastMMRegressor:
        kind().fit(data, y).summary(data, y)
    fh.FastHuberRegressorCV(l1_ratio=1.0, alphas=4, cv=2).fit(data, y)
    fh.huber_path(data, y, alphas=3)
    fh.FastHuberRegressor().partial_fit(data, y).partial_fit(data, y)
fh.FastHuberRegressor().fit(table, y).summary(table, y)
fh.FastHuberRegressor(alpha=1e-3).fit(sp.random_array((2500, 3000), density=0.003), y)
fh.compat.HuberRegressor().fit(X, y)
model, large = pickle.loads(pickle.dumps(fh.FastHuberRegressor().fit(X, y))), np.tile(X, (200, 1))
model.predict(large), model.predict(sp.csr_array(large))
assert "numba" not in sys.modules
model.fit(large, np.tile(y, 200))
assert "numba" in sys.modules
"""


def test_only_large_jobs_import_numba(monkeypatch):
    monkeypatch.delenv("FASTHUBER_BACKEND", raising=False)
    subprocess.run([sys.executable, "-c", SMALL_JOBS], check=True)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("FASTHUBER_BACKEND", "gpu")
    with pytest.raises(ValueError, match="FASTHUBER_BACKEND must be"):
        fasthuber.FastHuberRegressor().fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("name", ["FastHuberRegressor", "FastQuantileRegressor", "FastMMRegressor"])
@pytest.mark.parametrize("rows", [300, 12_000])
def test_both_back_ends_give_the_same_fit_and_errors(name, rows, monkeypatch):
    rng = np.random.default_rng(rows)
    table = pd.DataFrame({"x": rng.normal(size=rows), "g": rng.choice(list("abc"), rows)})
    y, tables = table["x"] + (table["g"] == "b") + rng.standard_t(3, rows), []
    for backend in "numpy", "numba":
        monkeypatch.setenv("FASTHUBER_BACKEND", backend)
        model = getattr(fasthuber, name)(tol=1e-9).fit(table, y)
        assert model.converged_
        tables.append(model.summary(table, y))
    assert_allclose(tables[0].params, tables[1].params, atol=0.05 * tables[0].bse.min())
    assert_allclose(tables[0].bse, tables[1].bse, rtol=0.02)
