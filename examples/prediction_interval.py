"""A 90% prediction interval for a flight's delay, and a plot that finds bad rows.

    python examples/prediction_interval.py [plot.png]

The data is that of flight_delays.py.
"""

import sys
import warnings

import numpy as np
from flight_delays import load_flights
from matplotlib.figure import Figure

from fasthuber import FastHuberRegressor, FastMMRegressor, FastQuantileRegressor

AT_TAKE_OFF = ["dep_delay", "distance", "hour", "origin", "carrier"]
NUMBERS = ["dep_delay", "distance", "air_time"]
SLIPS = 40


def interval(flights):
    held_out = np.random.default_rng(0).random(len(flights)) < 0.2
    known, new = flights[~held_out], flights[held_out]
    low, high = (
        FastQuantileRegressor(quantile=quantile)
        .fit(known[AT_TAKE_OFF], known["arr_delay"])
        .predict(new[AT_TAKE_OFF])
        for quantile in (0.05, 0.95)
    )
    print(
        f"The 90% interval covers {new['arr_delay'].between(low, high).mean():.1%} of "
        f"{len(new):,} held-out flights, and is {np.mean(high - low):.0f} minutes wide on average."
    )


def leverage(X):
    """Each row's distance from the centre, in the columns' own robust units."""
    deviations = (X - X.median()).abs()
    return np.sqrt(((deviations / deviations.median()) ** 2).sum(axis=1))


def bad_rows(flights, path):
    """A few distances are entered in metres, not in miles."""
    X, y = flights[NUMBERS].astype(float), flights["arr_delay"]
    clean = FastHuberRegressor().fit(X, y)
    slipped = np.zeros(len(y), bool)
    slipped[np.random.default_rng(1).choice(len(y), SLIPS, replace=False)] = True
    X.loc[slipped, "distance"] *= 1609
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        huber = FastHuberRegressor().fit(X, y)
    print("", *(f"{found.category.__name__}: {found.message}" for found in caught), sep="\n")
    mm = FastMMRegressor().fit(X, y)
    for name, model in ("Huber, before the slip", clean), ("Huber", huber), ("MM", mm):
        print(f"{name:<24}{1000 * model.coef_[1]:7.1f} minutes for 1,000 miles")

    residuals, distances = mm.standardized_residuals(X, y), leverage(X)
    found = (np.abs(residuals) > 4) & (distances > 300)
    print(
        f"{found.sum()} rows are far off in both ways; {(found & slipped).sum()} of them slipped."
    )
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(distances[~found], residuals[~found], ",", color="0.4")
    axes.plot(distances[found], residuals[found], "o", color="C3", label="bad rows")
    axes.set(xscale="symlog", yscale="symlog", xlim=(0, None))
    axes.set(xlabel="leverage: distance from the centre of X", ylabel="MM residual, in scales")
    axes.legend()
    figure.savefig(path)
    print(f"The plot is in {path}.")


if __name__ == "__main__":
    complete = load_flights().dropna(subset="arr_delay")
    interval(complete)
    bad_rows(complete, sys.argv[1] if len(sys.argv) > 1 else "leverage.png")
