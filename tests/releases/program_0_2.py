"""A program written for version 0.2.0, which names each public argument that it added.

Never edit it. Under that version, `python program_0_2.py > program_0_2.json` recorded its results.
It records no sandwich error, since those were corrected later.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fasthuber as fh

rng = np.random.RandomState(0)
table = pd.DataFrame({"a": rng.normal(size=900), "b": rng.normal(size=900)})
table["zip"], table["shop"] = rng.randint(3, size=900), rng.choice(list("pqrs"), 900)
y = (table["a"] + 2 * table["b"] + table["zip"] + rng.standard_t(3, 900)).to_numpy()
s = rng.randint(1, 4, 900)
numbers = table[["a", "b"]].copy()
table.loc[5, "a"] = np.nan
TABLE = {"categorical_features": ["zip"], "missing": "drop", "fit_intercept": True}
TABLE |= {"tol": 1e-10, "max_iter": 1000, "n_jobs": 1, "random_state": 0}


def estimators():
    models = {
        "huber": fh.FastHuberRegressor(verbose=False, **TABLE),
        "mm": fh.FastMMRegressor(efficiency=0.9, verbose=False, **TABLE),
        "quantile": fh.FastQuantileRegressor(
            quantile=0.6, alpha=0.0, l1_ratio=0.0, verbose=False, **TABLE
        ),
    }
    for name, m in models.items():
        m.fit(table, y, sample_weight=s)
        yield name, np.r_[m.coef_, m.intercept_, m.converged_, m.n_dropped_, len(m.categories_)]
        yield f"{name} names", [c == "shop[q]" for c in m.coef_names_]
        yield f"{name} rows", np.r_[m.predict(table)[:3], m.score(table, y, sample_weight=s)]
        groups = np.c_[np.arange(900) // 10, np.arange(900) % 50]
        t = m.summary(table, y, sample_weight=s, cov="sandwich", groups=groups, absorb=["shop"])
        yield f"{name} summary", np.r_[t.params, t.bse > 0, t.to_frame().shape]
    mm = models["mm"]
    yield "mm weights", np.r_[mm.robustness_weights(table, y)[:5], mm.scale_]
    yield "mm residuals", mm.standardized_residuals(table, y)[:5]
    yield "path", fh.huber_path(table, y, alphas=[0.1, 0.01], **TABLE).coefs
    yield "cv", fh.FastHuberRegressorCV(alphas=[1.0, 0.01], **TABLE).fit(table, y).coef_
    yield "warning", issubclass(fh.LeverageWarning, Warning)


def functions():
    loss = {"delta": None, "epsilon": 1.5, "alpha": 0.0, "fit_intercept": True, "tol": 1e-10}
    fits = fh.fit_many(
        numbers,
        y,
        groups=table["shop"],
        sample_weight=s,
        weight_type="frequency",
        n_jobs=1,
        verbose=False,
        **loss,
    )
    yield "many", np.c_[fits.coefs, fits.intercepts, fits.scales, fits.converged]
    yield "many table", fits.to_frame().shape
    reading = {"n_features": 3, "zero_based": False, "dtype": np.float32, "query_id": True}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.svm")
        path.write_text("1 qid:7 1:0.5 3:2\n-2 qid:8 2:4\n")
        whole = fh.load_svmlight(path, n_jobs=1, verbose=False, **reading)
        parts = list(fh.iter_svmlight(path, chunk_rows=1, n_jobs=1, verbose=False, **reading))
    for k, (X, targets, queries) in enumerate([whole, *parts]):
        yield f"svmlight {k}", np.c_[X.toarray(), targets, queries]


def results():
    return {name: np.ravel(v).astype(float).tolist() for name, v in [*estimators(), *functions()]}


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(np.round(v, 6).tolist())}' for name, v in results().items())
    print("{\n" + ",\n".join(lines) + "\n}")
