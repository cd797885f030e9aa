import itertools
import os

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def one_blas_thread():
    """On small matrices, and beside other test processes, more threads only wait."""
    with threadpool_limits(1):
        yield


def _strided(X):
    """Every other row of a wider array. A read outside the view finds NaN."""
    base = np.full((2 * X.shape[0], X.shape[1] + 3), np.nan)
    view = base[::2, 1:-2]
    view[:] = X
    return view


def _read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def _frame(library):
    def convert(X):
        return pytest.importorskip(library).DataFrame(
            {f"x{j}": x.copy() for j, x in enumerate(X.T)}
        )

    return convert


def _csr(X, index_type):
    X = sp.csr_array(X)
    X.indices, X.indptr = X.indices.astype(index_type), X.indptr.astype(index_type)
    return X


def _messy_csr(X):
    """Each value stored as two halves, with the columns of a row in falling order."""
    X = sp.csr_array(X[:, ::-1])
    arrays = np.repeat(X.data / 2, 2), np.repeat(X.shape[1] - 1 - X.indices, 2), 2 * X.indptr
    return sp.csr_matrix(arrays, shape=X.shape)


_LAYOUTS = {
    "C": lambda X: np.array(X, order="C"),
    "fortran": lambda X: np.array(X, order="F"),
    "strided": _strided,
    "read_only": _read_only,
    "float32": lambda X: X.astype(np.float32, order="C"),
    "memmap": None,  # needs a folder
    "pandas": _frame("pandas"),
    "polars": _frame("polars"),
    "csr_int32": lambda X: _csr(X, np.int32),
    "csr_int64": lambda X: _csr(X, np.int64),
    "csr_messy": _messy_csr,
    "csc": sp.csc_array,
    "coo": sp.coo_matrix,
}


@pytest.fixture(params=list(_LAYOUTS))
def layout(request, tmp_path):
    """A function from a dense float64 array to one kind of input, in new memory.

    Only "float32" can change the values. To pick layouts by name, use
    `pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)`.
    """
    numbers = itertools.count()

    def mapped(X):
        path = tmp_path / f"layout{next(numbers)}.npy"
        np.save(path, np.ascontiguousarray(X))
        return np.load(path, mmap_mode="r")

    return mapped if request.param == "memmap" else _LAYOUTS[request.param]


@pytest.fixture(params=["numpy", "numba"])
def compiled(request, monkeypatch):
    """Runs a test on each back end, whatever the size of its data. It is true for Numba's."""
    monkeypatch.setenv("FASTHUBER_BACKEND", request.param)
    return request.param == "numba"


@pytest.fixture(autouse=True)
def kernels_under_bounds_checks(monkeypatch):
    """Small data would otherwise run on NumPy, and no bounds of a kernel would be checked."""
    if os.environ.get("NUMBA_BOUNDSCHECK"):
        monkeypatch.setenv("FASTHUBER_BACKEND", "numba")


@pytest.fixture
def no_gram_matrix(monkeypatch):
    """Sends small data to the solvers of data that is too wide for a Gram matrix."""
    monkeypatch.setattr("fasthuber._linalg.subproblem.MOST_GRAM_COLUMNS", 0)
    monkeypatch.setattr("fasthuber._linalg.subproblem._ALWAYS_GRAM", 0)
