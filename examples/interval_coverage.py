"""How often do 95% intervals hold the truth? It prints the table of docs/errors.md.

    python examples/interval_coverage.py [RUNS]

Each cell simulates an estimator under one noise, design and size. Its figure is the coverage of the
coefficient that is farthest from 95%, over the runs in which no warning named that coefficient. It
exits with 1 if a figure lies outside 92 to 98% by more than the simulation's own error.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor

ESTIMATORS = {
    "Huber": FastHuberRegressor(n_jobs=1),
    "MM": FastMMRegressor(n_jobs=1),
    "Median": FastQuantileRegressor(n_jobs=1),
    "Quantile 0.9": FastQuantileRegressor(quantile=0.9, n_jobs=1),
}
NOISES = ("heavy-tailed", "skewed", "unequal", "clustered")
DESIGNS = (("numbers", 200), ("numbers", 2000), ("levels", 1000), ("absorbed", 2000))
CLUSTERS = {200: 50, 1000: 100, 2000: 100}  # An absorbed design has an effect for each.
LARGE = 200  # The truth is the fit to a sample this many times as large.
LEAST, MOST = 0.92, 0.98


def draw(rng, noise, design, n, clusters):
    group = np.arange(n) % clusters
    X = pd.DataFrame({"x": rng.normal(size=n), "treated": rng.random(n) < 0.4})
    if noise == "clustered":
        X["x"] = (X["x"] + rng.normal(size=clusters)[group]) / 2**0.5
    y = X["x"] + X["treated"]
    if noise == "heavy-tailed":
        y += rng.standard_t(3, n)
    elif noise == "skewed":
        y += rng.lognormal(size=n)
    elif noise == "unequal":
        y += rng.normal(size=n) * (1 + 2 * X["treated"]) * np.exp(X["x"] / 4)
    else:
        y += rng.normal(size=n) + rng.normal(size=clusters)[group] * (1 + X["x"] / 2)
    if design == "levels":
        X["kind"] = pd.Categorical(rng.choice(3, n, p=[0.6, 0.3, 0.1]))
    if design == "absorbed":
        X["unit"] = pd.Categorical(group)
        y += 3 * rng.normal(size=clusters)[group]
    return X, y, group if noise == "clustered" else None


def summarise(model, X, y, groups):
    """The summary, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        absorb = ["unit"] if "unit" in X else []
        summary = model.fit(X, y).summary(X, y, groups=groups, absorb=absorb)
    return summary, " ".join(str(warning.message) for warning in caught)


def cell(model, noise, design, n, runs):
    """Its text, and whether it holds."""
    rng, clusters = np.random.default_rng(0), CLUSTERS[n]
    truth = summarise(model, *draw(rng, noise, design, LARGE * n, LARGE * clusters))[0].params
    covered, quiet = np.zeros((2, runs, len(truth)), bool)
    for run in range(runs):
        summary, said = summarise(model, *draw(rng, noise, design, n, clusters))
        low, high = summary.conf_int().T
        covered[run], quiet[run] = (
            (low < truth) & (truth < high),
            [repr(name) not in said for name in summary.names],
        )
    counts = quiet.sum(axis=0)
    judged = counts >= runs / 4
    if not judged.any():
        return "warns", True
    rates = (covered & quiet).sum(axis=0)[judged] / counts[judged]
    slack = 2 * np.sqrt(0.95 * 0.05 / counts[judged])
    holds = bool(((rates > LEAST - slack) & (rates < MOST + slack / 2)).all())
    text, warned = f"{100 * rates[np.abs(rates - 0.95).argmax()]:.1f}", 1 - quiet.all(axis=1).mean()
    return f"{text} (warns in {warned:.0%})" if warned >= 0.05 else text, holds


def main(runs):
    lines = [(name, noise) for name in ESTIMATORS for noise in NOISES]
    jobs = (
        delayed(cell)(ESTIMATORS[name], noise, *design, runs)
        for name, noise in lines
        for design in DESIGNS
    )
    cells = Parallel(n_jobs=-1, return_as="generator")(jobs)
    print(
        "| Estimator | Noise | " + " | ".join(f"{kind}, {n:,} rows" for kind, n in DESIGNS) + " |"
    )
    print("|---" * (2 + len(DESIGNS)) + "|")
    all_hold = True
    for line in lines:
        own = [next(cells) for _ in DESIGNS]
        texts = [text if holds else f"**{text}**" for text, holds in own]
        print("| " + " | ".join([*line, *texts]) + " |", flush=True)
        all_hold &= all(holds for _, holds in own)
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000))
