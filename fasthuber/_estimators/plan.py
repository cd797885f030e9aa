"""Turn an estimator's options and input into a solver's task."""

from typing import Any, NamedTuple

import numpy as np

from .._data import options
from .._data.blocks import Blocks, LocalBlocks
from .._data.encoding import Encoding
from .._data.frames import is_dask
from .._data.inputs import LARGEST, Origin, require_targets
from .._data.pool import Pool
from .._data.problem import Problem
from .._data.reader import Reader, Rows
from .._linalg.penalty import Penalty
from .._models.solve import SOLVERS
from .._solvers.task import Options, Task
from .._solvers.threshold import FixedThreshold, MedianRule, ScaleRule
from .._stochastic.samplers import check_sampling

# Options
# -------
# Check an estimator's options, and turn them into the task that a solver is given.

# The threshold is `epsilon` times the scale. This generous limit keeps that product finite.
_MOST_EPSILON = 1e15
# A ridge penalty is in squared units of X, whose values may reach `LARGEST`. This generous limit,
# 1e250, lies well above that square and well below overflow.
_MOST_ALPHA = LARGEST**2.5


class Plan(NamedTuple):
    """A plan holds the checked options of a fit: all that it needs but the data."""

    rule: ScaleRule  # gives the loss, and chooses its threshold
    alpha: float
    l1_ratio: float
    positive: bool
    fit_intercept: bool
    settings: Options  # which solver runs, and when it stops

    @classmethod
    def of(cls, given: dict[str, Any], rule: ScaleRule | None = None) -> "Plan":
        """Check the arguments of an estimator or a function, which `given` holds by name.

        Without a `rule`, the loss is Huber's, and `delta` and `epsilon` set its threshold.
        """
        settings = Options(
            options.choice("solver", given.get("solver", "newton"), SOLVERS),
            check_sampling(given.get("sampling", "auto"), "auto"),
            options.count("batch_size", given.get("batch_size", 1)),
            options.number("tol", given["tol"]),
            options.count("max_iter", given.get("max_iter", Options().max_iter)),
            options.seed(given.get("random_state", 0)),
        )
        return cls(
            rule or _huber_rule(given["delta"], given["epsilon"]),
            options.number("alpha", given.get("alpha", 0.0), include_low=True, high=_MOST_ALPHA),
            options.number("l1_ratio", given.get("l1_ratio", 0.0), include_low=True, high=1.0),
            options.flag("positive", given.get("positive", False)),
            options.flag("fit_intercept", given["fit_intercept"]),
            settings,
        )

    def task(self, blocks: Blocks, alpha: float | None = None) -> Task:
        """Make the task of fitting these rows. A given `alpha` replaces the plan's."""
        penalty = Penalty.of(self.alpha if alpha is None else alpha, self.l1_ratio, self.positive)
        return Task(Problem(blocks, self.fit_intercept), self.rule, penalty, self.settings)


def _huber_rule(delta: Any, epsilon: Any) -> ScaleRule:
    """Fix the threshold at `delta`, or if that is None, let it be `epsilon` times the scale."""
    epsilon = options.number("epsilon", epsilon, high=_MOST_EPSILON)
    if delta is None:
        return MedianRule(epsilon)
    if isinstance(delta, float | np.floating) and delta == np.inf:
        return FixedThreshold(np.inf)
    return FixedThreshold(options.number("delta", delta, low=1 / LARGEST, high=LARGEST))


# Rows
# ----
# Read the rows to fit or to summarise into blocks, from memory, a memory map or Dask.


class Source(NamedTuple):
    blocks: Blocks
    origin: Origin  # the caller's columns, and row numbers unless X is Dask's, for messages
    dropped: int  # the number of rows left out for a missing value
    total: int  # the number of rows that were given
    missing: str = "raise"  # the estimator's option for missing values

    @classmethod
    def of(cls, rows: Rows, pool: Pool, missing: str) -> "Source":
        blocks = LocalBlocks(rows.data, pool, rows.origin)
        return cls(blocks, rows.origin, rows.dropped, rows.total, missing)


def open_source(
    X: Any, y: Any, weights: Any, reader: Reader, pool: Pool, fitted: Encoding | None = None
) -> Source:
    """Read X, which is a `Table` or a Dask collection, with its targets and weights.

    Categorical columns get the levels of the `fitted` encoding, or without one, those found in X.
    """
    if is_dask(X):
        from .._data import cluster

        blocks, encoding, dropped = cluster.read(X, y, weights, reader, fitted)
        return Source(blocks, Origin(encoding), dropped, blocks.shape.n + dropped, reader.missing)
    if fitted:
        rows = reader.read(X, fitted, require_targets(y), weights, pool)
        rows.require_some()
    else:  # `learn` makes the same two checks itself.
        rows = reader.learn(X, y, weights, pool)
    return Source.of(rows.compact(pool), pool, reader.missing)
