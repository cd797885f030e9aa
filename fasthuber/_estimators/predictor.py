"""Predict new rows from a fit, in this process or on a Dask cluster's workers.

A level of a categorical column that the fit did not see gets the weighted mean of that column's
effects.
"""

from typing import Any, NamedTuple

import numpy as np

from .._data import options
from .._data.encoding import Encoding
from .._data.frames import column_label
from .._data.pool import Pool
from .._data.reader import Reader, Rows
from .._data.table import as_table
from .._kernels.arrays import Array, dot


class Predictor(NamedTuple):
    reader: Reader
    encoding: Encoding  # the encoding of the levels that had weight
    coef: Array
    intercept: float
    weights: Array  # for each coefficient of a level, the weight that the level had in the fit

    def read(self, X: Any, y: Any, pool: Pool) -> tuple[Rows, Array]:
        """Read X and y. Return the rows, and the predictions for those that were not dropped."""
        rows = self.reader.read(as_table(X), self.encoding, y, None, pool, lenient=True)
        if not len(rows.data.y):
            return rows, np.empty(0)
        fitted = rows.checked(pool).X.predict(self.coef, self.intercept, pool)
        for j, factor in zip(self.encoding.levels, self.encoding.factors, strict=True):
            if j in rows.unseen:
                # Unseen levels were read as the first level, so swap its effect for the mean.
                effects = self.coef[factor.start : factor.stop]
                weights = self.weights[factor.start : factor.stop]
                fitted[rows.unseen[j]] += dot(effects, weights) / weights.sum() - effects[0]
        if rows.unseen:
            self._warn_of_unseen(rows)
        return rows, fitted

    def _warn_of_unseen(self, rows: Rows) -> None:
        findings = [
            f"{mask.sum()} in {column_label(self.encoding.names, j)}, such as "
            + rows.unseen_label(j).removeprefix("the level ")
            for j, mask in sorted(rows.unseen.items())
        ]
        options.warn(
            f"Some rows of X have levels or gaps that the fit did not see: {'; '.join(findings)}. "
            "They get their column's mean effect"
        )

    def predict(self, X: Any, pool: Pool | None = None) -> Array:
        """Return a prediction for each row of X, with NaN for a row that was dropped."""
        rows, fitted = self.read(X, None, pool or Pool())
        return rows.spread(fitted)
