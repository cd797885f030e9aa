"""Turn an estimator's options into a `Task`, and its input into a `Problem`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._data import options
from .._data.blocks import LocalBlocks
from .._data.encoding import Encoding
from .._data.inputs import LARGEST, require_targets
from .._data.pool import Pool
from .._data.problem import Problem
from .._data.reader import Reader, compacted, require_rows
from .._data.table import is_dask
from .._linalg.penalty import Penalty
from .._models.solve import SOLVERS
from .._solvers.task import Task
from .._solvers.threshold import FixedThreshold, MedianRule, ScaleRule
from .._stochastic.samplers import check_sampling

# The threshold is `epsilon` times the scale. This generous limit keeps that product finite.
_MOST_EPSILON = 1e15
# A ridge penalty is in squared units of X, whose values may reach `LARGEST`. This generous limit,
# 1e250, lies well above that square and well below overflow.
_MOST_ALPHA = LARGEST**2.5


def checked_task(given: Mapping[str, Any], rule: ScaleRule | None = None) -> Task:
    """Check the arguments of an estimator or a function, which `given` holds by name.

    Without a `rule`, the loss is Huber's, and `delta` and `epsilon` set its threshold.
    """
    options.flag("fit_intercept", given["fit_intercept"])
    options.flag("warm_start", given.get("warm_start", False))
    alpha = options.number("alpha", given.get("alpha", 0.0), include_low=True, high=_MOST_ALPHA)
    l1_ratio = options.number("l1_ratio", given.get("l1_ratio", 0.0), include_low=True, high=1.0)
    positive = options.flag("positive", given.get("positive", False))
    return Task(
        rule or _huber_rule(given["delta"], given["epsilon"]),
        Penalty(alpha * (1 - l1_ratio), alpha * l1_ratio, positive),
        solver=options.choice("solver", given.get("solver", "newton"), SOLVERS),
        tol=options.number("tol", given["tol"]),
        max_iter=options.count("max_iter", given.get("max_iter", 1000)),
        sampling=check_sampling(given.get("sampling", "auto"), "auto"),
        batch_size=options.count("batch_size", given.get("batch_size", 1)),
        seed=options.seed(given.get("random_state", 0)),
    )


def _huber_rule(delta: Any, epsilon: Any) -> ScaleRule:
    """Fix the threshold at `delta`, or if that is None, let it be `epsilon` times the scale."""
    epsilon = options.number("epsilon", epsilon, high=_MOST_EPSILON)
    if delta is None:
        return MedianRule(epsilon)
    if isinstance(delta, float | np.floating) and delta == np.inf:
        return FixedThreshold(np.inf)
    return FixedThreshold(options.number("delta", delta, low=1 / LARGEST, high=LARGEST))


def read_problem(
    X: Any,
    y: Any,
    weights: Any,
    reader: Reader,
    intercept: bool,
    pool: Pool,
    fitted: Encoding | None = None,
) -> Problem:
    """Read X, which is a `Table` or a Dask collection, with its targets and weights.

    Categorical columns get the levels of the `fitted` encoding, or without one, those found in X.
    """
    if is_dask(X):
        from .._data import cluster

        return Problem(cluster.read(X, y, weights, reader, fitted), bool(intercept))
    if fitted:
        data, origin = reader.read(X, fitted, require_targets(y), weights, pool)
    else:
        data, origin = reader.learn(X, y, weights, pool)
    require_rows(origin)
    data, origin = compacted(data, origin, pool)
    return Problem(LocalBlocks(data, pool, origin), bool(intercept))
