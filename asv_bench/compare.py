"""Compare fasthuber with its peers, in one run, and print Markdown tables.

python -m asv_bench.compare [--plot FILE] [sparse] [fits] [jobs] [epochs] [features]
    [threads] [startup]
"""

import argparse
import functools
import io
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.sparse as sp
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import HuberRegressor, LassoCV, LinearRegression, Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVR
from threadpoolctl import threadpool_limits

import fasthuber
from fasthuber import FastHuberRegressor, FastQuantileRegressor

from . import epochs, jobs, peers, scaling, startup
from .common import FITS, dense, excess, flights, hashed_flights, seconds, sparse, workers_and_firms

PATIENCE = 3.0  # seconds; a run that takes longer is a peer's last
PROBLEMS = {
    **{name: (build, {"alpha": alpha}) for name, (build, alpha) in FITS.items()},
    "narrow": (lambda: dense(1_000_000, 10), {}),
    "small": (lambda: dense(20_000, 3), {}),
    "tall lasso": (lambda: dense(100_000, 100), {"alpha": 0.1, "l1_ratio": 1.0}),
    "wide lasso": (lambda: dense(500, 5000), {"alpha": 5.0, "l1_ratio": 1.0}),
}
# name: (builder, alpha times the number of rows)
SPARSE_PROBLEMS = {
    "hashed flights, ridge 10": (lambda: hashed_flights(120_000), 10),
    "hashed flights, ridge 1": (lambda: hashed_flights(120_000), 1),
    "word counts, ridge 1": (lambda: sparse(100_000, 200_000, 30), 1),
}
PLOTTED = {}  # for each problem, each library's seconds
LEAST_SQUARES = "least squares"
PEERS = {
    "fasthuber": peers.ours,
    "L-BFGS": peers.lbfgs,
    "HuberRegressor": peers.huber_regressor,
    "SGDRegressor": peers.sgd_regressor,
    "skglm": peers.skglm,
    "RLM": peers.rlm,
}


def table(head, rows):
    for line in [head, ["---"] * len(head), *rows]:
        print("| " + " | ".join(map(str, line)) + " |")
    print(flush=True)


def curve(fit, A, X, y, best, centre=0.0, units=1.0):
    """Seconds and excess of ever longer runs on `A`, which is `(X − centre) / units`."""
    A = peers.by_columns(A) if fit is peers.skglm else A
    if fit in (peers.ours, peers.skglm):
        fit(A, y, best, 2)  # compiles
    points = []
    for effort in range(20):
        start = time.perf_counter()
        w, b = fit(A, y, best, effort)
        took, w = time.perf_counter() - start, w / units
        points.append((took, max(excess(X, y, w, b - np.sum(centre * w), best), 1e-12)))
        if points[-1][1] <= peers.TARGET and took < 1:
            points[-1] = seconds(functools.partial(fit, A, y, best, effort)), points[-1][1]
        if points[-1][1] <= peers.TARGET or took > PATIENCE:
            break
    return points


def curves(X, y, options):
    """Keyed by the peer, and by whether its columns were standardised, free of charge."""
    found, best = {}, FastHuberRegressor(tol=1e-11, **options).fit(X, y)
    for name, fit in PEERS.items():
        if best.alpha if name == "RLM" else best.l1_ratio and name in ("L-BFGS", "HuberRegressor"):
            continue
        aim = peers.joint_optimum(X, y, best) if name == "HuberRegressor" else best
        found[name, False] = curve(fit, X, X, y, aim)
        if not best.alpha and name != "fasthuber":  # with a penalty it would be another problem
            centre, units = X.mean(axis=0), X.std(axis=0)
            found[name, True] = curve(fit, (X - centre) / units, X, y, aim, centre, units)
        elif name == "L-BFGS" and sp.issparse(X):
            units = np.sqrt(np.ravel(X.power(2).mean(axis=0)) + best.alpha)
            found[name, True] = curve(functools.partial(fit, units=units), X, X, y, aim)
    return found


def compare_sparse(_):
    """Each peer solves its own problem, on the used columns alone, and so does fasthuber."""
    from cyanure.estimators import Regression

    def timed(model, X, y, repeats=1):
        return seconds(lambda: model.fit(X, y), repeats)

    def median_excess(model, best, X, y):
        residuals = [np.abs(y - fit.predict(X)) for fit in (model, best)]
        gap = (residuals[0] - residuals[1]).mean() / 2
        gap += best.alpha / 2 * (model.coef_ @ model.coef_ - best.coef_ @ best.coef_)
        return gap / np.median(residuals[1])

    rows = []
    for name, (build, ridge) in SPARSE_PROBLEMS.items():
        X, y = build()
        used, alpha = sp.csr_matrix(X[:, np.unique(X.indices)]), ridge / len(y)
        huber, median = FastHuberRegressor(alpha=alpha), FastQuantileRegressor(alpha=alpha)
        squares = FastHuberRegressor(alpha=alpha, delta=np.inf)
        ours = [timed(model, X, y, 2) for model in (huber, squares, median)]
        best = FastHuberRegressor(alpha=alpha, delta=1e9, tol=1e-9).fit(used, y)
        others = {
            "Ridge": Ridge(ridge),
            "Cyanure": Regression(lambda_1=alpha, tol=1e-6, n_threads=1, verbose=False),
            "LinearSVR": LinearSVR(C=1 / (2 * ridge), random_state=0),
        }
        PLOTTED[name], cells = {"fasthuber": ours[0]}, []
        for peer, model in others.items():
            took = PLOTTED[name][peer] = timed(model, used, y)
            if peer == "LinearSVR":
                reached = median_excess(model, median.fit(used, y), used, y)
            else:
                reached = excess(used, y, np.ravel(model.coef_), np.sum(model.intercept_), best)
            cells.append(f"{took:.2g} ({max(reached, 1e-9):.0e})")
        PLOTTED[name][LEAST_SQUARES] = PLOTTED[name].pop("Ridge")
        huber_time, squares_time, median_time = (f"{took:.2g}" for took in ours)
        rows.append([name, huber_time, squares_time, *cells[:2], median_time, cells[2]])
    head = ["Huber", "Least squares", "`Ridge`", "Cyanure", "Median", "`LinearSVR`"]
    table(["Seconds (excess)", *head], rows)


def compare_fits(plot):
    def cell(points):
        took, reached = points[-1]
        return f"{took:.2g}" if reached <= peers.TARGET else f"({min(e for _, e in points):.0e})"

    times, rows = PLOTTED, []
    for problem, (build, options) in PROBLEMS.items():
        X, y = build()
        title, found = f"{problem}, {X.shape[0]:,} × {X.shape[1]:,}", curves(X, y, options)
        plain = seconds(functools.partial(peers.least_squares, X, y, **options))
        cells = [[cell(v) for (peer, _), v in found.items() if peer == name] for name in PEERS]
        rows.append([title, *(" / ".join(both) or "–" for both in cells), f"{plain:.2g}"])
        times[title] = {LEAST_SQUARES: plain}
        for (name, _), points in found.items():
            if points[-1][1] <= peers.TARGET:
                times[title][name] = min(points[-1][0], times[title].get(name, np.inf))
    table(["Seconds to an excess of 1e-6", *PEERS, LEAST_SQUARES], rows)
    if plot:
        draw(times, plot)


def draw(times, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 4.6), layout="constrained")
    axes = figure.subplots()
    names = [LEAST_SQUARES, *PEERS, "Cyanure", "LinearSVR"]
    axes.axvline(1, color="C0", linewidth=2.5, label="fasthuber")
    for k, (name, marker) in enumerate(zip(names, "s.oD^vP*X", strict=True)):
        ratios = [row.get(name, np.nan) / row["fasthuber"] for row in times.values()]
        if name != "fasthuber" and np.isfinite(ratios).any():
            axes.plot(ratios, list(times), marker, color=f"C{k}" if k else "k", label=name)
    axes.set(xscale="log", xlabel="time over that of fasthuber's Huber fit")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def compare_jobs(_):
    from statsmodels.api import RLM, QuantReg

    def row(name, job, peer, call, factor=1):
        job.run()
        ours, theirs = seconds(job.run, 5), factor * seconds(call)
        return [name, f"{ours:.2g}", peer, f"{theirs:.2g}"]

    def prepared(job, *parameters):
        job.prepare(*parameters)
        return job

    mm, quantile, panel, many = (
        prepared(job()) for job in (jobs.MM, jobs.Quantile, jobs.Table, jobs.Many)
    )
    plain, (X, y) = LinearRegression(), quantile.data
    encoder = make_column_transformer((OneHotEncoder(), ["unit", "week"]), remainder="passthrough")
    pipeline, exact = make_pipeline(encoder, plain), QuantReg(y, np.c_[X, np.ones(len(y))])
    loop = [RLM(y, np.c_[X, np.ones(len(y))]) for X, y in many.each(many.count // 10)]
    rows = [
        row("MM, 100,000 × 10", mm, "`LinearRegression`", lambda: plain.fit(*mm.data)),
        row("Quantile 0.9, 200,000 × 10", quantile, "`LinearRegression`", lambda: plain.fit(X, y)),
        row("The same", quantile, "statsmodels' `QuantReg`", lambda: exact.fit(0.9)),
        row(
            "300,000 rows and 3,050 levels, with clustered errors",
            panel,
            "`OneHotEncoder` and `LinearRegression`, without errors",
            lambda: pipeline.fit(*panel.data),
        ),
        row("3,000 fits of 100 × 5", many, "`RLM` in a loop", lambda: [m.fit() for m in loop], 10),
    ]
    rows += [*hard_panel_rows(row, prepared), text_row(row, prepared)]
    for digits in jobs.Reader.params:
        reader = prepared(jobs.Reader(), digits)
        name = f"{len(reader.text) / 1e6:.0f} MB of svmlight, {digits} digits"
        peer = "`load_svmlight_file`", lambda r=reader: load_svmlight_file(io.BytesIO(r.text))
        rows.append(row(name, reader, *peer))
    table(["Job", "Seconds", "Peer", "Its seconds"], rows)


def hard_panel_rows(row, prepared):
    import pyfixest

    job = prepared(jobs.HardPanel(), 1_000_000)
    for name, ring in ("at random", False), ("on a ring", True):
        X, y = job.data = workers_and_firms(1_000_000, ring)
        options = {"vcov": {"CRV1": "worker"}, "lean": True, "demeaner": pyfixest.LsmrDemeaner()}
        peer = functools.partial(
            pyfixest.feols, "y ~ x + z | worker + firm", X.assign(y=y), **options
        )
        yield row(
            f"1,000,000 rows of workers and firms {name}, with clustered errors",
            job,
            "pyfixest's least squares",
            peer,
        )


def text_row(row, prepared):
    job, peer = prepared(jobs.TextCrossValidation(), 4000), LassoCV(alphas=20, eps=1e-2)
    return row(
        "L1 cross-validation, CSR of 4,000 × 20,000",
        job,
        "`LassoCV`, down to 0.01 of the top",
        lambda: peer.fit(*job.data),
    )


def compare_epochs(_):
    rows, options = [], {"penalty": None, "fit_intercept": False, "max_iter": 10, "tol": None}
    peer = SGDRegressor("huber", epsilon=1, learning_rate="constant", eta0=1e-4, **options)
    for layout, build in epochs.LAYOUTS.items():
        X, y = build(1_000_000)
        sgd = functools.partial(fasthuber.sgd, X, y, random_state=0)
        ours = [seconds(functools.partial(sgd, sampling=way)) for way in ("importance", "tiled")]
        theirs = seconds(functools.partial(peer.fit, X, y), 2)
        rows.append([layout, *(f"{took * 100:.0f}" for took in (*ours, theirs))])
    table(["Nanoseconds a row", "`sgd`", '`sampling="tiled"`', "`SGDRegressor`"], rows)


def path_share(X, y, l1_ratio):
    path = functools.partial(fasthuber.huber_path, X, y, l1_ratio=l1_ratio, n_jobs=1)
    models = [FastHuberRegressor(alpha=a, l1_ratio=l1_ratio, n_jobs=1) for a in path().alphas]
    return f"{seconds(path) / seconds(lambda: [model.fit(X, y) for model in models]):.2f}"


def compare_features(_):
    rows, (X, y) = [], flights()
    for name, data in ("flights", (X, y)), ("csr 50,000 × 20,000", sparse(50_000, 20_000, 30)):
        shares = " / ".join(path_share(*data, l1_ratio) for l1_ratio in (0.0, 1.0))
        rows.append([f"A path's time over that of 20 fits, L2 / L1: {name}", shares])
    ours, theirs = fasthuber.compat.HuberRegressor(), HuberRegressor()
    ratio = seconds(lambda: theirs.fit(X, y), 1) / seconds(lambda: ours.fit(X, y))
    rows.append(["`compat.HuberRegressor`'s speed over scikit-learn's: flights", f"{ratio:.0f}"])
    for name, passes, shuffle in (
        ("flights", 1, 1),
        ("flights", 1, 0),
        ("flights csr", 5, 1),
        ("csr", 5, 1),
    ):
        reached, ratio = scaling.stream(name, passes, shuffle)
        how = f"{name}, {passes} × {'shuffled' if shuffle else 'in date order'}"
        rows.append(
            [f"A stream's excess / threshold's ratio: {how}", f"{reached:.0e} / {ratio:.3f}"]
        )
    table(["Measure", "Value"], rows)


def gains(call):
    """Of two threads in one call, and of two separate calls at once, which share no work."""
    with ThreadPoolExecutor(2) as pool:
        ways = lambda: call(1), lambda: call(2), lambda: list(pool.map(call, [1, 1]))
        call(2)
        one, two, both = np.array([[seconds(way, 1) for way in ways] for _ in range(15)]).T
    spreads = (np.percentile(gain, [50, 10, 90]) for gain in (one / two, 2 * one / both))
    return [f"{np.median(one):.2f}", *("{:.2f} ({:.2f}–{:.2f})".format(*s) for s in spreads)]


def compare_threads(_):
    tall, wide = dense(1_000_000, 100), sparse(1_000_000, 50_000, 50)
    sgd = functools.partial(fasthuber.sgd, epochs=5, random_state=0)
    calls = {
        "`fit`, dense": lambda k: FastHuberRegressor(n_jobs=k).fit(*tall),
        "`fit`, csr": lambda k: FastHuberRegressor(alpha=1e-5, n_jobs=k).fit(*wide),
        "`sgd`, dense, batches of 16,384": lambda k: sgd(*tall, batch_size=16_384, n_jobs=k),
        "`sgd`, dense, batches of 1,024": lambda k: sgd(*tall, batch_size=1024, n_jobs=k),
        "`sgd`, csr, batches of 16,384": lambda k: sgd(*wide, batch_size=16_384, n_jobs=k),
        "`sgd`, csr, batches of 1,024": lambda k: sgd(*wide, batch_size=1024, n_jobs=k),
    }
    head = ["Call", "Seconds on one thread", "Gain from two", "Gain of two separate calls"]
    table(head, [[name, *gains(call)] for name, call in calls.items()])


def compare_startup(_):
    def run(job, size):
        clocked = (
            f"import time; start = time.perf_counter(); {job}; print(time.perf_counter() - start)"
        )
        code = startup.EMPTY_CACHE + startup.DATA.format(startup.ROWS[size]) + clocked
        return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))

    jobs = {name: f"import fasthuber; fasthuber.{job}" for name, job in startup.JOBS.items()}
    jobs["`HuberRegressor`, dense"] = (
        "from sklearn.linear_model import HuberRegressor; HuberRegressor().fit(X, y)"
    )
    rows = [
        [name, *(f"{run(job, size):.1f}" for size in startup.ROWS)] for name, job in jobs.items()
    ]
    table(["Seconds, with an empty cache", *(f"{n:,} rows" for n in startup.ROWS.values())], rows)
    X, y = dense(500, 5)
    times = [
        seconds(lambda m=m: m.fit(X, y), 200) for m in (FastHuberRegressor(), HuberRegressor())
    ]
    table(
        ["Milliseconds", "fasthuber", "`HuberRegressor`"],
        [["A warm fit of 500 × 5", *(f"{1e3 * t:.1f}" for t in times)]],
    )


def main():
    parts = {"sparse": compare_sparse, "fits": compare_fits, "jobs": compare_jobs}
    parts |= {"epochs": compare_epochs}
    parts |= {"features": compare_features, "threads": compare_threads, "startup": compare_startup}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="where to save the plot of the fits' times")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["RAYON_NUM_THREADS"] = "1"  # pyfixest's threads
    os.environ["OMP_NUM_THREADS"] = "1"  # what n_jobs=None then means
    with threadpool_limits(1):
        for name in arguments.parts:
            parts[name](arguments.plot)


if __name__ == "__main__":
    main()
