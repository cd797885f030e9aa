"""A fit's predictions for new rows, here or on a cluster's workers."""

from typing import Any, NamedTuple

import numpy as np

from .._data import options
from .._data.encoding import Encoding
from .._data.frames import column_label
from .._data.pool import Pool
from .._data.reader import Reader, Rows
from .._kernels.arrays import Array
from .._models.levels import with_mean_effects


class Predictor(NamedTuple):
    reader: Reader
    encoding: Encoding  # with a spare level in each factor
    theta: Array
    unseen: Array  # a mask of the levels that had no weight

    @classmethod
    def of(cls, reader: Reader, encoding: Encoding, theta: Array, weights: Array) -> "Predictor":
        """`weights` are those of the levels, and 1 for numbers."""
        if not encoding.levels:
            return cls(reader, encoding, theta, weights[:0])
        ends, spare = [factor.stop for factor in encoding.factors], encoding.with_spare_levels()
        theta, weights = np.insert(theta, ends, 0.0), np.insert(weights, ends, 0.0)
        return cls(reader, spare, with_mean_effects(theta, spare.factors, weights), weights == 0)

    def read(self, X: Any, y: Any, weights: Any, pool: Pool) -> tuple[Rows, Array]:
        """The rows, and the predictions for those that were kept."""
        rows = self.reader.read(X, self.encoding, y, weights, pool)
        if not len(rows.data.y):
            return rows, np.empty(0)
        design = rows.checked(pool).X
        if self.encoding.levels:
            self._warn_of_unseen(rows, self.unseen[design.codes()])
        return rows, design.predict(self.theta[:-1], self.theta[-1], pool)

    def _warn_of_unseen(self, rows: Rows, unseen: Array) -> None:
        lines = []
        for j, column in zip(self.encoding.levels, unseen.T, strict=True):
            if column.any():
                labels = rows.factors[j]
                label = labels.levels[rows.kept(labels.codes)[column.argmax()]]
                name = column_label(self.encoding.names, j)
                lines.append(f"{column.sum()} in {name}, such as {label!r}")
        if lines:
            options.warn(
                f"Some rows of X have levels that the fit did not see: {'; '.join(lines)}. They "
                "get their column's mean effect"
            )

    def predict(self, X: Any, pool: Pool | None = None) -> Array:
        rows, fitted = self.read(X, None, None, pool or Pool())
        return rows.spread(fitted)
