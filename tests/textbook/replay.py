"""Runs the NumPy reference on the rows that a seed gives."""

import numpy as np
from numpy.testing import assert_allclose

import fasthuber
from fasthuber._data import options
from fasthuber._stochastic.samplers import sampler_for

from .. import reference

SAMPLINGS = ["importance", "uniform", "shuffle", "cyclic"]
SCHEDULES = ["constant", "inverse", "inverse_sqrt", "linear"]


def point(result):
    return np.append(result.coef, result.intercept)


def assert_close(actual, expected):
    """Equal but for rounding, relative to the largest entry."""
    assert_allclose(actual, expected, rtol=0, atol=1e-11 * np.abs(expected).max(), equal_nan=False)


def orders(sampling, constants, random_state, epochs):
    sampler, rows = sampler_for(sampling, constants, options.seed(random_state)), []
    for _ in range(epochs):
        sampler.next_epoch()
        rows.append(sampler.rows(0, len(constants)).copy())
    return rows


def path(X, y, *, random_state, epochs, sampling="importance", **rest):
    """What `sgd` should hold after each step, for dense float64 X."""
    named = {key: rest[key] for key in ("fit_intercept", "sample_weight") if key in rest}
    constants = reference.lipschitz(X, **named)
    if isinstance(sampling, fasthuber.AliasTable):
        chances = sampling.probabilities
    else:
        chances = constants if sampling == "importance" else np.ones(len(y))
    rows = orders(sampling, constants, random_state, epochs)
    return reference.sgd(X, y, rows, chances / chances.sum(), **rest)


def check_sgd(convert, X, y, **settings):
    settings = {"random_state": 5, "epochs": 3} | settings
    result = fasthuber.sgd(convert(X), y, **settings)
    assert_close(point(result), path(X, y, **settings)[-1])
    return result
