"""Start-up, each time in a new process. Small jobs compile nothing; large ones do."""

DATA = """
import numpy as np, pandas as pd, scipy.sparse as sp
rng = np.random.default_rng(0)
X = rng.normal(size=({}, 5))
y = X[:, 0] + rng.standard_t(3, len(X))
table = pd.DataFrame(X, columns=list("abcde")).assign(g=pd.Categorical(np.arange(len(X)) % 7))
columns = 1800 * np.arange(5) + rng.integers(1800, size=X.shape)
wide = sp.csr_array((X.ravel(), columns.ravel(), np.arange(0, X.size + 1, 5)), (len(X), 9000))
"""
EMPTY_CACHE = """
import os, tempfile
folder = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = folder.name
"""
JOBS = {
    "dense": "FastHuberRegressor().fit(X, y).predict(X)",
    "csr": "FastHuberRegressor(alpha=1e-3).fit(wide, y)",
    "table and summary": "FastHuberRegressor().fit(table, y).summary(table, y)",
    "quantile": "FastQuantileRegressor().fit(table, y)",
    "MM": "FastMMRegressor().fit(table, y)",
}
ROWS = {"small": 1000, "large": 200_000}


class Import:
    repeat, rounds = 3, 1

    def timeraw_import(self):
        return "import fasthuber"


class ColdStart:
    """The import and a first job, with an empty cache of kernels."""

    params, param_names = (list(ROWS), list(JOBS)), ["size", "job"]
    repeat, rounds, timeout = 2, 1, 600

    def timeraw_first_job(self, size, job):
        return f"import fasthuber; fasthuber.{JOBS[job]}", EMPTY_CACHE + DATA.format(ROWS[size])


class WarmStart:
    """The same with kernels on disk."""

    repeat, rounds, timeout = 3, 1, 600
    _job, _data = f"import fasthuber; fasthuber.{JOBS['dense']}", DATA.format(ROWS["large"])

    def setup(self):
        exec(self._data + self._job, {})

    def timeraw_first_large_fit(self):
        return self._job, self._data
