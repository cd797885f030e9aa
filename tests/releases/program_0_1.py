"""A program written for version 0.1.0, which names each of its public arguments. Never edit it.

Under that version, `python program_0_1.py > program_0_1.json` recorded its results.
"""

import json

import numpy as np
import pandas as pd
import scipy.sparse as sp

import fasthuber as fh
from fasthuber.compat import HuberRegressor

rng = np.random.RandomState(0)
X = rng.normal(size=(400, 3))
y = X @ [1.0, 2.0, 0.0] + 3 + rng.standard_t(3, 400)
s = rng.randint(1, 4, 400)
LOSS = {"delta": 1.5, "alpha": 0.01, "sample_weight": s}
RUN = {"step": None, "epochs": 5, "record_every": 1, "callback": lambda record, coef: False}
DRAWS = {"batch_size": 2, "schedule": "linear", "random_state": 0}
FIT = {"delta": None, "epsilon": 1.5, "positive": False, "fit_intercept": True, "solver": "auto"}
FIT |= {"l1_ratio": 0.5, "tol": 1e-10, "max_iter": 500, "n_jobs": 1, "random_state": 0}


def plain_methods():
    common, table = {**LOSS, **RUN, "fit_intercept": True, "n_jobs": 1}, fh.AliasTable(weights=s)
    norms = fh.lipschitz(X, fit_intercept=True, sample_weight=s)
    runs = [
        fh.sgd(X, y, sampling="importance", average=True, w0=np.ones(3), **common, **DRAWS),
        fh.sgd(sp.csr_matrix(X), y, sampling=table, **common, **DRAWS),
        fh.gradient_descent(X, y, schedule="constant", w0=None, **common),
        fh.finite_sum_sgd(
            lambda w, i: w - X[i], np.ones(400), np.zeros(3), sampling="shuffle", **RUN, **DRAWS
        ),
    ]
    for k, r in enumerate(runs):
        counts = r.step, r.n_steps, r.n_accesses, len(r.history)
        yield f"run {k}", np.r_[r.coef, r.intercept, r.objective or 0, counts]
    yield "objective", fh.objective(X, y, coef=np.ones(3), intercept=1.0, **LOSS)
    yield "gradient", np.append(*fh.gradient(X, y, coef=np.ones(3), intercept=1.0, **LOSS))
    yield "table", np.r_[norms[:3], table.probabilities[:3], table.draw(size=3, random_state=0)]
    yield "error", issubclass(fh.DivergenceError, ArithmeticError)


def estimators():
    more = {"sampling": "auto", "batch_size": 1, "warm_start": True, "verbose": False}
    frame, model = pd.DataFrame(X, columns=list("abc")), fh.FastHuberRegressor(**FIT, **more)
    m = model.set_params(alpha=0.0).fit(frame, y, sample_weight=s)
    yield "fit", np.r_[m.coef_, m.intercept_, m.delta_, m.scale_, m.converged_, m.n_features_in_]
    yield "course", [m.solver_ == "newton", m.n_iter_ > 0, m.excess_ < 1e-10, len(m.history_[0])]
    yield "rows", np.r_[m.predict(frame)[:3], m.standardized_residuals(frame, y)[:3]]
    yield "score", m.score(frame, y, sample_weight=s)
    for cov, groups in ("classic", None), ("sandwich", None), ("sandwich", np.arange(400) // 4):
        t = m.summary(
            frame,
            y,
            sample_weight=s,
            cov=cov,
            groups=groups,
            feature_names=list("uvw"),
            weight_type="frequency",
        )
        intervals = t.conf_int(level=0.9), t.fitted_interval(frame[:2], level=0.9)
        both = np.r_[t.params, t.bse, t.pvalues, np.vstack(intervals).ravel(), t.to_frame().shape]
        # Sandwich errors have since been corrected for the threshold and for leverage.
        yield f"summary {cov} {groups is None}", both if cov == "classic" else t.params
    yield "stream", m.partial_fit(frame, y, sample_weight=s, decay=0.9).coef_
    path = fh.huber_path(X, y, alphas=[0.1, 0.01], sample_weight=s, **FIT)
    yield "path", np.c_[path.alphas, path.coefs, path.intercepts, path.deltas, path.converged]
    cv = fh.FastHuberRegressorCV(alphas=[1.0, 0.01], cv=3, scoring=None, **FIT)
    cv.fit(X, y, sample_weight=s, groups=None)
    yield "cv", np.r_[cv.alpha_, cv.alphas_, cv.loss_path_.ravel(), cv.best_estimator_.coef_]
    theirs = {"epsilon": 1.5, "max_iter": 100, "alpha": 0.1, "warm_start": False, "tol": 1e-6}
    m = HuberRegressor(fit_intercept=True, **theirs).fit(X, y, sample_weight=s)
    yield "compat", np.r_[m.coef_, m.intercept_, m.scale_, m.outliers_.sum()]


def results():
    return {
        name: np.ravel(v).astype(float).tolist() for name, v in [*plain_methods(), *estimators()]
    }


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(np.round(v, 6).tolist())}' for name, v in results().items())
    print("{\n" + ",\n".join(lines) + "\n}")
