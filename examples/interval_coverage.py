"""How often do 95% intervals hold the truth? It prints the tables of docs/errors.md.

    python examples/interval_coverage.py [RUNS]

Each cell simulates an estimator under one noise and design. Its figure is the coverage of the
coefficient that is farthest from 95%, over all samples. A NaN error makes no claim, so it counts as
covering, and the cell says how often that happened. A figure is bold if it lies outside 92 to 98%
by more than the simulation's error, unless it is high with under 5 degrees of freedom.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import norm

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


def experiment(rng, sizes, treated):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    X = pd.DataFrame({"treated": rng.permutation(len(sizes))[groups] < treated})
    X["x"] = rng.normal(size=len(X))
    return X, 0.5 * rng.normal(size=len(sizes))[groups] + rng.standard_t(4, len(X)), groups


def skewed_column(rng):
    X = pd.DataFrame({"x": rng.lognormal(size=30), "z": rng.normal(size=30)})
    return X, np.sqrt(X["x"]) * rng.standard_t(4, 30), None


def small_group(rng, noise):
    X = pd.DataFrame({"small": np.arange(500) < 14})
    return X, rng.normal(size=500) * np.where(X["small"], noise, 1), None


def levels_of_three(rng):
    unit = np.arange(360) // 3
    effect = rng.normal(size=120)[unit]
    X = pd.DataFrame({"x": effect + rng.normal(size=360), "unit": pd.Categorical(unit)})
    return X, effect + rng.standard_t(4, 360), None


# In these, only the first column is judged. Its true coefficient is 0, except for the 0.9 quantile
# of the small groups.
THIN = {
    "3 treated clusters of 40": lambda rng: experiment(rng, [15] * 40, 3),
    "8 clusters": lambda rng: experiment(rng, [50] * 8, 4),
    "One cluster has half of the rows": lambda rng: experiment(rng, [490] + [10] * 49, 25),
    "15 rows": lambda rng: (pd.DataFrame({"x": rng.normal(size=15)}), rng.normal(size=15), None),
    "30 rows, a skewed column": skewed_column,
    "Absorbed levels of 3 rows": levels_of_three,
    "A group of 14, a tenth as noisy": lambda rng: small_group(rng, 0.1),
    "A group of 14, 3 times as noisy": lambda rng: small_group(rng, 3),
}


def summarise(model, X, y, groups):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        absorb = ["unit"] if "unit" in X else []
        return model.fit(X, y).summary(X, y, groups=groups, absorb=absorb)


def text_of(summaries, truth, judged):
    low, high = np.array([summary.conf_int()[judged] for summary in summaries]).T
    rates = 1 - ((truth[:, None] < low) | (high < truth[:, None])).mean(axis=1)
    k = np.abs(rates - 0.95).argmax()
    df = np.array([summary.df[judged][k] for summary in summaries])
    slack, lacking = 2 * np.sqrt(0.95 * 0.05 / len(summaries)), np.isnan(df).mean()
    is_thin = np.mean(df >= 5) < 0.5
    holds = rates[k] > LEAST - slack and (is_thin or rates[k] < MOST + slack / 2)
    text = f"{100 * rates[k]:.1f}" if holds else f"**{100 * rates[k]:.1f}**"
    return text + "†" * int(is_thin) + (f" ({lacking:.0%} NaN)" if lacking >= 0.01 else "")


def ordinary_cell(name, noise, design, n, runs):
    model, rng, clusters = ESTIMATORS[name], np.random.default_rng(0), CLUSTERS[n]
    runs //= 4 if (name, design) == ("MM", "absorbed") else 1  # These fits are the slowest by far.
    truth = summarise(model, *draw(rng, noise, design, LARGE * n, LARGE * clusters)).params
    summaries = [summarise(model, *draw(rng, noise, design, n, clusters)) for _ in range(runs)]
    return text_of(summaries, truth, slice(None))


def thin_cell(name, design, runs):
    model, rng = ESTIMATORS[name], np.random.default_rng(0)
    summaries = [summarise(model, *THIN[design](rng)) for _ in range(runs)]
    ratio = {"a tenth as noisy": 0.1, "3 times as noisy": 3}.get(design.split(", ")[-1], 1)
    truth = (ratio - 1) * norm.ppf(getattr(model, "quantile", 0.5))
    if design == "30 rows, a skewed column" and name == "Quantile 0.9":
        return "not linear"
    first = int(summaries[0].names[0] == "intercept")
    return text_of(summaries, np.array([truth]), slice(first, first + 1))


def print_table(heads, lines, jobs):
    """Print a table with a cell for each job, and return whether all hold."""
    cells, holds = Parallel(n_jobs=-1, return_as="generator")(jobs), True
    print("\n| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for line in lines:
        text = " | ".join([*line, *(next(cells) for _ in heads[len(line) :])])
        print(f"| {text} |", flush=True)
        holds &= "**" not in text
    return holds


def main(runs):
    jobs = (delayed(thin_cell)(name, design, runs) for design in THIN for name in ESTIMATORS)
    thin_holds = print_table(["Design", *ESTIMATORS], [[design] for design in THIN], jobs)
    lines = [(name, noise) for name in ESTIMATORS for noise in NOISES]
    jobs = (delayed(ordinary_cell)(*line, *design, runs) for line in lines for design in DESIGNS)
    heads = ["Estimator", "Noise", *(f"{kind}, {n:,} rows" for kind, n in DESIGNS)]
    return int(not (print_table(heads, lines, jobs) and thin_holds))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 400))
