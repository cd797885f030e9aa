"""Good input of any kind gives the same numbers, is left as it was, and is not copied."""

import copy
import io
import os
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import fasthuber
from fasthuber._data.layouts import Sparse
from fasthuber._kernels.arrays import frozen
from fasthuber._kernels.operands import Csr

from .. import reference
from ..textbook.replay import assert_close, check_sgd

X, y, weights = reference.problem(20, 4)
counts = np.abs(np.round(4 * X))


def assert_holds(given, values):
    """Row kernels and full passes both read `values` from `given`."""
    values = np.array(values, dtype=np.float64)
    targets, w = np.resize(y, len(values)), np.linspace(0.01, 0.1, values.shape[1])
    assert_close(fasthuber.lipschitz(given), reference.lipschitz(values))
    assert_close(
        fasthuber.gradient(given, targets, w)[0], reference.gradient(values, targets, w)[0]
    )
    check_sgd(lambda _: given, values, targets, batch_size=len(values), sampling="cyclic")


def arrays_of(X):
    if not sp.issparse(X):
        return [np.asarray(X)]
    return [X.data, X.row, X.col] if X.format == "coo" else [X.data, X.indices, X.indptr]


def peak_bytes(call):
    call()  # compiles
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_callers_arrays_stay_as_they_were(layout):
    given, vectors = layout(X), [y.copy(), weights.copy(), np.full(4, 0.01)]
    before = copy.deepcopy([(a, a.flags.writeable) for a in arrays_of(given) + vectors])
    settings = {"sample_weight": vectors[1], "w0": vectors[2], "alpha": 0.1}
    fasthuber.sgd(given, vectors[0], sampling="shuffle", random_state=0, **settings)
    fasthuber.gradient_descent(given, vectors[0], **settings)
    for array, (values, writeable) in zip(arrays_of(given) + vectors, before, strict=True):
        assert_array_equal(array, values)
        assert array.flags.writeable == writeable


@pytest.mark.parametrize(
    "layout",
    ["C", "fortran", "read_only", "float32", "memmap", "csr_int32", "csr_int64"],
    indirect=True,
)
def test_no_copy(layout):
    given, targets = layout(np.ones((1000, 1000))), np.ones(1000)
    copies = 1 if isinstance(given, np.ndarray) and np.isfortran(given) else 0
    assert peak_bytes(lambda: fasthuber.gradient_descent(given, targets, epochs=1)) < 500_000
    assert peak_bytes(lambda: fasthuber.sgd(given, targets, epochs=1)) < 500_000 + copies * 8e6


def test_svmlight_data_is_not_copied():
    file = io.BytesIO()
    dump_svmlight_file(np.ones((200, 1600)), np.ones(200), file)
    file.seek(0)
    given, targets = load_svmlight_file(file)
    # A copy of the indices would take 4 or 8 bytes a value, depending on SciPy's version.
    assert peak_bytes(lambda: fasthuber.sgd(given, targets)) < 2 * given.nnz
    assert_close(given @ fasthuber.sgd(given, targets).coef, targets)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_wide_sparse_data_is_never_made_dense(kind):
    columns = np.random.default_rng(0).choice(50_000, 500, replace=False)
    wide = sp.csr_array((np.ones(500), columns, np.arange(0, 501, 5)), shape=(100, 50_000))
    wide, settings = wide.asformat(kind), {"alpha": 0.01, "epochs": 2}
    limit = 12 * 8 * 50_000  # 12 vectors; dense data would be 100
    assert peak_bytes(lambda: fasthuber.sgd(wide, np.ones(100), average=True, **settings)) < limit
    assert peak_bytes(lambda: fasthuber.gradient_descent(wide, np.ones(100), **settings)) < limit


@pytest.mark.parametrize("dtype", [bool, "u1", "i8", "f2", ">f8", ">f4", np.longdouble, object])
def test_dense_dtypes(dtype):
    assert_holds(counts.astype(dtype), counts.astype(dtype))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
def test_sparse_formats_and_dtypes(kind, dtype):
    assert_holds(sp.csr_array(counts.astype(dtype)).asformat(kind), counts.astype(dtype))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_read_only_integers_with_reversed_and_duplicate_indices(kind):
    data, indices, indptr = np.uint8([200, 1, 200, 3, 4]), [2, 0, 2, 1, 0], [0, 3, 3, 5]
    given = sp.csr_array((data, indices, indptr), shape=(3, 3)).asformat(kind)
    for array in arrays_of(given):
        array.flags.writeable = False
    assert_holds(given, [[1, 0, 400], [0, 0, 0], [4, 3, 0]])


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(np.float64).reshape(array.shape)
    view[:] = array
    return view


VIEWS = {
    "reversed": X[::-1, ::-1],
    "every_other_column": X[:, ::2],
    "one_column": X[:, 2:3],
    "new_axis": y[:, None],
    "fortran_rows": np.asfortranarray(X)[2:9],
    "one_fortran_row": np.asfortranarray(X)[5:6],
    "broadcast": np.broadcast_to(X[0], X.shape),
    "windows": sliding_window_view(y, 5),
    "unaligned": unaligned(X),
    "masked": np.ma.array(X),
    "lists": X.tolist(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    assert_holds(VIEWS[name], VIEWS[name])


def test_a_file_of_integers(tmp_path):
    np.save(tmp_path / "X.npy", (10 * counts).astype(np.int16))
    assert_holds(np.load(tmp_path / "X.npy", mmap_mode="r"), 10 * counts)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_that_mix_booleans_and_numbers(frame):
    columns = {"a": X[:, 0] > 0, "b": X[:, 2].astype("f4"), "c": counts[:, 3].astype(int), "d": y}
    assert_holds(frame(columns), np.column_stack(list(columns.values())))


@pytest.mark.parametrize("dtype", ["Float64", "Int64", object, pd.SparseDtype(float, 0)], ids=str)
def test_pandas_dtypes(dtype):
    frame = pd.DataFrame(counts).astype(dtype)
    assert_holds(frame, counts)
    assert all(frame.dtypes == dtype)


@pytest.mark.parametrize(
    "convert", [list, pd.Series, pd.DataFrame, pl.Series, pl.DataFrame, lambda v: v[:, None]]
)
def test_kinds_of_vector(convert):
    value = fasthuber.objective(X, convert(y), convert(X[0]), sample_weight=convert(weights))
    assert value == fasthuber.objective(X, y, X[0], sample_weight=weights)


def test_indexes_are_refused_if_reordered_and_else_matched_by_position():
    frame, backwards = pd.DataFrame(X), np.arange(20)[::-1]
    expected = fasthuber.objective(frame, pd.Series(y), X[0])
    assert fasthuber.objective(frame, pd.Series(y, backwards + 100), X[0]) == expected
    with pytest.raises(ValueError, match="X and y have the same index labels"):
        fasthuber.objective(frame, pd.Series(y, backwards), X[0])
    with pytest.raises(ValueError, match="y and sample_weight have the same index labels"):
        fasthuber.objective(X, pd.Series(y), X[0], sample_weight=pd.Series(weights, backwards))
    with pytest.raises(ValueError, match="X and sample_weight have the same index labels"):
        fasthuber.lipschitz(frame, sample_weight=pd.Series(weights, backwards))


@pytest.fixture
def hollow(tmp_path):
    """Maps a file of many gigabytes. Only the pages that are written take any space."""
    if os.name != "posix":
        pytest.skip("needs files with holes")

    def create(shape, dtype):
        path = tmp_path / "hollow"
        try:
            return np.memmap(path, dtype, "w+", shape=shape)
        except OSError as error:
            pytest.skip(f"can't map a large file: {error}")
        finally:
            path.unlink(missing_ok=True)

    return create


@pytest.mark.parametrize("transpose", [False, True])
def test_dense_offsets_beyond_32_bits(hollow, transpose):
    view = hollow((3, 2**31 + 8), np.float64)[:, :4]
    view[:] = X[:3]
    view = view.T if transpose else view
    assert max(view.strides) // 8 > 2**31
    assert_holds(view, view)


def test_sparse_offsets_beyond_32_bits(hollow):
    """A range of rows from the far end of a matrix, since checking all of one reads gigabytes."""
    small, start = sp.csr_array(X), 2**32 - 10
    data, indices = (hollow(start + small.nnz, dtype) for dtype in (np.float64, np.uint64))
    data[start:], indices[start:] = small.data, small.indices
    indptr = small.indptr.astype(np.uint64) + np.uint64(start)
    matrix = Sparse(Csr(frozen(data), frozen(indices), frozen(indptr)), *X.shape)
    assert_close(matrix.matvec(X[0]), X @ X[0])
    assert_close(matrix.rmatvec(y)[:-1], X.T @ y)
