"""Fit data from part files, from Parquet batches, from a memory map and on a Dask cluster.

python examples/big_data.py                 # small files, in a temporary folder
python examples/big_data.py --gigabytes 3   # only part files of 3 GB as CSR, in half that memory
"""

import argparse
import pickle
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.datasets import dump_svmlight_file

from fasthuber import FastHuberRegressor, iter_svmlight, load_svmlight

WIDTH = 100
TRUTH = np.linspace(-1, 1, WIDTH)
LAYOUT = {"n_features": WIDTH, "zero_based": True}  # a part of the data can't show these


def rows(n, seed=0, density=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, WIDTH)) * (rng.random((n, WIDTH)) < density)
    return X, X @ TRUTH + rng.standard_t(2, n)


def show(name, model):
    print(f"{name:<28}worst coefficient {np.abs(model.coef_ - TRUTH).max():.3f} from the truth")


def write_svmlight(path, n, seed=0):
    dump_svmlight_file(*rows(n, seed, density=0.1), str(path), zero_based=True)
    return path


def svmlight(path):
    show("svmlight, whole", FastHuberRegressor().fit(*load_svmlight(path)))
    model = FastHuberRegressor()
    for X, y in iter_svmlight(path, chunk_rows=10_000, **LAYOUT):
        model.partial_fit(X, y)
    show("svmlight, in chunks", model)


def write_parquet(path):
    X, y = rows(50_000)
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_parquet(path, row_group_size=12_500)


def parquet(path):
    import pyarrow.parquet

    model = FastHuberRegressor()
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(10_000):
        frame = batch.to_pandas()
        model.partial_fit(frame.drop(columns="y"), frame["y"])
    show("Parquet batches", model)


def from_files(paths):
    """Dask arrays with a block for each svmlight file."""
    import dask
    import dask.array as da

    parts = [dask.delayed(load_svmlight, nout=2)(path, n_jobs=1, **LAYOUT) for path in paths]
    blocks = [da.from_delayed(X, (np.nan, WIDTH), meta=sp.csr_array((0, 0))) for X, _ in parts]
    targets = [da.from_delayed(y, (np.nan,), float) for _, y in parts]
    return da.concatenate(blocks), da.concatenate(targets)


def cluster(folder):
    import dask.dataframe as dd
    from distributed import Client

    paths = [write_svmlight(folder / f"part{k}.svm", 12_500, k) for k in range(4)]
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        frame = dd.read_parquet(folder / "rows.parquet", split_row_groups=True)
        model = FastHuberRegressor().fit(frame.drop(columns="y"), frame["y"])
        show(f"Dask, Parquet, {model.n_rounds_} rounds", model)
        model = FastHuberRegressor().fit(*from_files(paths))
        show(f"Dask, svmlight, {model.n_rounds_} rounds", model)


def memory_map(path):
    X, y = rows(100_000)
    np.save(path, X)
    show("dense memory map", FastHuberRegressor().fit(np.load(path, mmap_mode="r"), y))


def clicks(n, seed):
    """Rows of 50 fields, hashed into 2²² columns. A few values of each field are very common."""
    rng = np.random.default_rng(seed)
    values = (2000 ** rng.random((n, 50))).astype(np.int64) + 2000 * np.arange(50)
    columns = (values * 2654435761 % 2**22).astype(np.int32)
    X = sp.csr_array(
        (np.ones(50 * n), columns.ravel(), np.arange(n + 1, dtype=np.int32) * 50), (n, 2**22)
    )
    X.sort_indices()
    return X, np.sin(values).sum(axis=1) / 5 + rng.standard_t(3, n)


@contextmanager
def stage(name):
    start = time.perf_counter()
    yield
    print(f"{name:<28}{time.perf_counter() - start:.2f} s", flush=True)


def parts_to_model(folder, gigabytes):
    """From a folder of svmlight files to a stored model, without ever holding the rows."""
    (folder / "parts").mkdir()
    for k in range(round(gigabytes / 0.012)):
        path = folder / f"parts/part-{k:05}"
        if k < 8:
            dump_svmlight_file(*clicks(20_000, k), str(path), zero_based=True)
        else:  # Writing text is slow, so the other parts are copies.
            shutil.copy(folder / f"parts/part-{k % 8:05}", path)
    (folder / "parts/_SUCCESS").touch()

    with stage("parse the parts"):
        layout = {"n_features": 2**22, "zero_based": True}
        X, y = load_svmlight(folder / "parts", memmap=folder / "arrays", **layout)
    with stage(f"fit {12 * X.nnz / 1e9:.2f} GB from disk"):
        model = FastHuberRegressor(alpha=2e-4).fit(X, y)
    with stage("store and reopen"):
        size = (folder / "model.pickle").write_bytes(pickle.dumps(model))
        model = pickle.loads((folder / "model.pickle").read_bytes())
    new, targets = clicks(10_000, seed=99)
    errors = [np.median(np.abs(targets - guess)) for guess in (model.predict(new), np.median(y))]
    print(f"{size / 1e6:.1f} MB stored; converged: {model.converged_}")
    print("median error on new rows {:.3f}, and of a constant {:.3f}".format(*errors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, help="Unix only; at least 2")
    gigabytes = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if gigabytes:
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 0.5e9),) * 2)
            parts_to_model(folder, gigabytes)
            return
        parts_to_model(folder, 0.024)
        svmlight(write_svmlight(folder / "rows.svm", 50_000))
        write_parquet(folder / "rows.parquet")
        parquet(folder / "rows.parquet")
        memory_map(folder / "X.npy")
        cluster(folder)


if __name__ == "__main__":
    main()
