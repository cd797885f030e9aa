"""Fit data from svmlight files, from Parquet batches, from a memory map and on a Dask cluster.

python examples/big_data.py              # small files, in a temporary folder
python examples/big_data.py --memmap 3   # only a 3 GB memory map, with half as much memory
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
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
    import scipy.sparse as sp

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


def memory_map(path, gigabytes):
    targets = []
    with path.open("wb") as file:
        for seed in range(max(round(gigabytes * 1e9 / (8 * WIDTH * 50_000)), 1)):
            X, y = rows(50_000, seed)
            X.tofile(file)
            targets.append(y)
    X = np.memmap(path, np.float64, "r").reshape(-1, WIDTH)
    start = time.perf_counter()
    model = FastHuberRegressor().fit(X, np.concatenate(targets))
    show(f"{X.nbytes / 1e9:.2f} GB map, {time.perf_counter() - start:.1f} s", model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memmap", type=float, metavar="GB", help="Unix only; at least 2")
    gigabytes = parser.parse_args().memmap
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if gigabytes:
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 0.5e9),) * 2)
            memory_map(folder / "X.bin", gigabytes)
            return
        svmlight(write_svmlight(folder / "rows.svm", 50_000))
        write_parquet(folder / "rows.parquet")
        parquet(folder / "rows.parquet")
        memory_map(folder / "X.bin", 0.08)
        cluster(folder)


if __name__ == "__main__":
    main()
