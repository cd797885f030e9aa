"""Draw the sample for an MM fit's random search, so that it has rows along every direction.

A uniform sample misses a column that is mostly 0, or two columns that rarely differ. So rows are
also drawn in proportion to their leverage (Drineas, Mahoney and Muthukrishnan, 2006), and weighted
by one over their chance. Each row is first scaled to unit length, or a few huge values would take
all of their column's leverage and hide its other rows.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block, join
from ..._data.design import Design
from ..._data.inputs import Data
from ..._kernels.arrays import Array, frozen
from ..._solvers.problem import Problem

# A direction that few rows share gets about this many of them. Its outliers are then very unlikely
# to be the majority of the sample unless they nearly are in the data.
_ROWS_PER_DIRECTION = 80
_ENOUGH_VALUES = 30  # This many nonzero values of a uniform sample show a column's typical size.
# An eigenvalue of the Gram matrix below this share of the trace is taken for rounding.
_LEAST_EIGENVALUE = 1e-11


class Scaling(NamedTuple):
    """Centres some columns, divides them by their typical sizes, and appends the intercept's."""

    columns: Array
    centre: Array
    units: Array
    intercept: bool

    def apply(self, X: Design) -> Array:
        rows = np.empty((X.n, len(self.columns) + 1), order="F")  # NumPy is slow along short rows.
        np.subtract(_dense(X, self.columns), self.centre, out=rows[:, :-1])
        rows[:, -1] = self.intercept
        rows *= 1 / np.append(self.units, 1.0)
        return rows


def _dense(X: Design, columns: Array) -> Array:
    return (X if len(columns) == X.d else X.columns(columns)).toarray()


def typical_sizes(deviations: Array) -> Array:
    """Return the lower quartile of each column's nonzero absolute values, or 1 if it has none.

    Huge outliers hardly move that quartile.
    """
    magnitudes = np.sort(np.abs(deviations), axis=0)
    zero_counts = (magnitudes == 0).sum(axis=0)
    places = np.minimum(zero_counts + (len(magnitudes) - zero_counts) // 4, len(magnitudes) - 1)
    units = magnitudes[places, np.arange(len(places))]
    return np.where(units > 0, units, 1.0)


def _nonzero_values(
    block: Block, _state: Any, columns: Array, centre: Array
) -> tuple[list[Array], ...]:
    """Collect each column's nonzero deviations from its centre, which are few."""
    found: tuple[list[Array], ...] = tuple([] for _ in columns)
    for part in block.X.chunks(len(columns)):
        deviations = _dense(block.X[part], columns) - centre
        for pieces, column in zip(found, deviations.T, strict=True):
            pieces.append(column[column != 0])
    return found


def _scaling(problem: Problem, columns: Array, uniform: Data, numeric: Array) -> Scaling:
    """Take the columns' centres and typical sizes from the `uniform` sample.

    A numeric column that seldom leaves its centre there gets its typical size from all rows.
    """
    values = _dense(uniform.X, columns).astype(np.float64)
    centre = np.median(values, axis=0) if problem.fit_intercept else np.zeros(len(columns))
    units = typical_sizes(values - centre)
    rare = ((values != centre).sum(axis=0) < _ENOUGH_VALUES) & np.isin(columns, numeric)
    if rare.any():
        found = problem.scan(_nonzero_values, columns[rare], centre[rare])
        units[rare] = [
            typical_sizes(np.concatenate([[0.0], *pieces])[:, None])[0] for pieces in found
        ]
    return Scaling(columns, centre, units, problem.fit_intercept)


def unit_rows(rows: Array) -> Array:
    """Scale each row to unit length. Rows of zeros stay as they are."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return rows * (1 / np.where(lengths > 0, lengths, 1.0))[:, None]


def inverse_root(gram: Array) -> Array:
    """Return a matrix R such that `R @ R.T` is the pseudo-inverse of `gram`."""
    values, axes = np.linalg.eigh(gram)
    seen = values > _LEAST_EIGENVALUE * gram.trace()
    return axes[:, seen] / np.sqrt(values[seen])


def _gram(block: Block, _state: Any, scaling: Scaling) -> Array:
    """Sum the outer products of the block's rows of positive weight, each at unit length."""
    gram = np.zeros((len(scaling.columns) + 1,) * 2)
    for part in block.X.chunks(len(gram)):
        rows = unit_rows(scaling.apply(block.X[part]))
        rows = rows if block.weights[part].all() else rows[block.weights[part] > 0]
        gram += rows.T @ rows
    return gram


def _draw(
    block: Block, _state: Any, scaling: Scaling, root: Array, least_chance: float, seed: int
) -> list[Data]:
    """Draw each row with a chance in proportion to its leverage, but at least `least_chance`.

    `root` is the `inverse_root` of the Gram matrix of all rows at unit length.
    """
    chances = np.empty(block.X.n)
    for part in block.X.chunks(len(root)):
        rows = scaling.apply(block.X[part])
        whitened, squares = rows @ root, np.einsum("ij,ij->i", rows, rows)
        chances[part] = np.einsum("ij,ij->i", whitened, whitened) / np.where(
            squares > 0, squares, 1.0
        )
    chances = np.clip(_ROWS_PER_DIRECTION * chances, least_chance, 1.0) * (block.weights > 0)
    drawn = np.flatnonzero(
        np.random.default_rng([seed, block.start]).random(len(chances)) < chances
    )
    X, y, weights = block.data.take(drawn)
    return [Data(X, y, frozen(weights / chances[drawn]))] if len(drawn) else []


def search_sample(problem: Problem, columns: Array, numeric: Array, rows: int, seed: int) -> Data:
    """Draw about `rows` rows uniformly, and more of those with high leverage in `columns`."""
    uniform = problem.blocks.sample(rows, seed | 1)
    if uniform.X.n >= problem.count:
        return uniform
    scaling = _scaling(problem, columns, uniform, numeric)
    root = inverse_root(problem.scan(_gram, scaling))
    return join(problem.scan(_draw, scaling, root, rows / problem.count, seed))
