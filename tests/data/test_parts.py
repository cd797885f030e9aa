"""Folders of part files, the arrays that they are parsed into on disk, and fits from there."""

import gzip
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

from fasthuber import FastHuberRegressor, FastQuantileRegressor, iter_svmlight, load_svmlight
from tests.estimators.test_wide import crosses, on_disk, scattered

PARTS = {
    "part-0": b"1 qid:4 1:2",
    "part-1": b"",
    "part-2.bz2": b"",
    "part-3.gz": gzip.compress(b"2 qid:5 2:1 3:3\n"),
    "_SUCCESS": b"",
    ".part-0.crc": b"crc\0",
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for name, text in PARTS.items():
        (folder / name).write_bytes(text)
    return folder


def test_a_folder_or_a_list_is_read_as_one_file(folder, capsys):
    for source in (
        folder,
        str(folder),
        sorted(folder.glob("part*")),
        tuple(sorted(folder.glob("p*"))),
    ):
        X, y = load_svmlight(source, verbose=True)
        assert X.toarray().tolist() == [[2, 0, 0], [0, 1, 3]] and y.tolist() == [1, 2]
        assert (shown := capsys.readouterr().err).count("\n") == 1 and "100%" in shown
        [(chunk, _)] = iter_svmlight(source, n_features=3, zero_based=False)
        assert_array_equal(chunk.toarray(), X.toarray())
    (folder / "part-4").write_bytes(b"3 0:7\n")  # One file's index 0 moves the columns of all.
    assert load_svmlight(folder)[0].toarray().tolist() == [[0, 2, 0, 0], [0, 0, 1, 3], [7, 0, 0, 0]]
    with pytest.raises(ValueError, match=r"part-3.gz: line 1: '3:3'.*start at 0"):
        load_svmlight(folder, n_features=3)


def test_sources_without_rows(folder):
    with pytest.raises(ValueError, match="All files are empty"):
        load_svmlight([folder / "part-1", folder / "part-2.bz2"])
    with pytest.raises(FileNotFoundError, match="part-9"):
        iter_svmlight([folder / "part-0", folder / "part-9"], n_features=3, zero_based=True)
    (folder / "day=1").mkdir()
    with pytest.raises(ValueError, match="no files"):
        load_svmlight(folder / "day=1")
    with pytest.raises(ValueError, match="day=1 is a folder"):
        load_svmlight(folder)


@pytest.mark.parametrize("options", [{}, {"zero_based": True}, {"query_id": True, "dtype": "f4"}])
def test_mapped_arrays_equal_those_in_memory(folder, tmp_path, options):
    rows = tmp_path / "new" / "rows"
    (X, *vectors), expected = (
        load_svmlight(folder, memmap=rows, **options),
        load_svmlight(folder, **options),
    )
    assert all(isinstance(array, np.memmap) for array in (X.data, X.indices, X.indptr, *vectors))
    arrays = [
        np.load(rows / f"{name}.npy", mmap_mode="r") for name in ("data", "indices", "indptr")
    ]
    for found in X, sp.csr_array(tuple(arrays), tuple(np.load(rows / "shape.npy"))):
        assert found.dtype == expected[0].dtype
        assert_array_equal(found.toarray(), expected[0].toarray())
    assert_array_equal(vectors, expected[1:])
    before = {path: path.read_bytes() for path in rows.iterdir()}
    with pytest.raises(ValueError, match=r"already holds data\.npy"):
        load_svmlight(folder, memmap=rows)
    assert {path: path.read_bytes() for path in rows.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("part-4", b"1 1:2\n1 x\n", "part-4: line 2"),
        ("part-4", b"1 1:2\n1 2:", "part-4: line 2"),
        ("part-4.gz", gzip.compress(b"1 1:2\n" * 99, mtime=0)[:-9], "part-4.gz: .*truncated"),
    ],
)
def test_a_damaged_part_is_named_and_leaves_no_arrays(folder, tmp_path, name, text, message):
    (folder / name).write_bytes(text)
    with pytest.raises(ValueError, match=message):
        load_svmlight(folder, memmap=tmp_path / "rows")
    assert not list((tmp_path / "rows").iterdir())
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == PARTS | {name: text}


def test_ctrl_c_leaves_no_arrays(tmp_path):
    class Interrupted:
        blocks = 3

        def read(self, size):
            self.blocks -= 1
            if not self.blocks:
                raise KeyboardInterrupt
            return b"1 1:2\n" * 1000

    with pytest.raises(KeyboardInterrupt):
        load_svmlight(Interrupted(), memmap=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a limit on the size of files")
def test_a_full_disk_leaves_no_arrays(tmp_path):
    code = f"""
import io, resource, fasthuber
fasthuber.load_svmlight(io.BytesIO(b"1 1:2"))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)
fasthuber.load_svmlight(io.BytesIO(b"1 1:2\\n" * 99_999), memmap={str(tmp_path)!r})"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "OSError" in done.stderr.splitlines()[-1] and not list(tmp_path.iterdir())


def allocated(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_parsing_to_disk_takes_bounded_memory(tmp_path):
    X, y = crosses(5000)
    dump_svmlight_file(X, y, str(tmp_path / "part"), zero_based=False)
    folders = iter("ab")
    parts = [tmp_path / "part"] * 200
    peak = allocated(lambda: load_svmlight(parts, memmap=tmp_path / next(folders), n_jobs=1))
    assert peak < 30e6 < (tmp_path / "a/data.npy").stat().st_size / 2


@pytest.mark.bounds
@pytest.mark.parametrize("estimator", [FastHuberRegressor, FastQuantileRegressor])
def test_sorted_rows_are_fitted_in_windows_in_like_epochs(estimator, tmp_path, monkeypatch):
    monkeypatch.setattr("fasthuber._stochastic.samplers._WINDOW_BYTES", 200_000)
    X, y = crosses(20_000)
    X, y = scattered(X[np.argsort(y)], 1 << 18)[0], np.sort(y)
    mapped, expected = (estimator(alpha=1e-3).fit(A, y) for A in (on_disk(X, tmp_path), X))
    assert mapped.solver_ == "sdca" and mapped.n_iter_ <= 1.5 * expected.n_iter_
    assert np.std(mapped.predict(X) - expected.predict(X)) < 3e-3


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("gap", ["X", "y", "both"])
def test_a_gap_does_not_load_the_map(gap, sparse, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 100))
    y = X.sum(axis=1) + rng.normal(size=len(X))
    X[9, 3], y[7] = np.nan if gap != "y" else 0, np.nan if gap != "X" else 0
    np.save(tmp_path / "X", X)
    mapped = on_disk(sp.csr_array(X), tmp_path) if sparse else np.load(tmp_path / "X.npy", "r")
    model, expected = (
        FastHuberRegressor(missing="drop"),
        FastHuberRegressor(missing="drop").fit(X, y),
    )
    assert allocated(lambda: model.fit(mapped, y)) < X.nbytes / 2
    assert model.n_dropped_ == expected.n_dropped_ == 1 + (gap == "both")
    assert_allclose(
        model.standardized_residuals(mapped, y), expected.standardized_residuals(X, y), atol=0.02
    )
    groups = np.where(np.isnan(y), None, np.arange(len(y)) // 100)
    errors = [m.summary(A, y, groups=groups).bse for m, A in ((model, mapped), (expected, X))]
    assert_allclose(*errors, rtol=1e-2)
