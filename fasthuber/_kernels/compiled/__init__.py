"""Implement the operations of `reference.py` in Numba, along with the loops that work row by row.

This is the only folder that imports Numba. A function that has the name of one in `reference.py`
takes and returns the same things. It lays out the scratch arrays, and calls a compiled kernel.
"""

from . import batches, coordinates, draws, finite_sum, many, saga, sdca, sgd, svmlight
from .median import distribution
from .newton import fit_small, sweep
from .passes import (
    evaluate,
    follow,
    gradient_pass,
    mark_columns,
    matvec,
    normal_matvec,
    presence,
    renumber,
    reweigh,
    rmatvec,
    smoothing_bias,
    squared_norms,
    total_difference,
    total_loss,
)
from .tiles import border, gram_diagonal, table_gram, weighted_gram

__all__ = [
    "batches",
    "border",
    "coordinates",
    "distribution",
    "draws",
    "evaluate",
    "finite_sum",
    "fit_small",
    "follow",
    "gradient_pass",
    "gram_diagonal",
    "many",
    "mark_columns",
    "matvec",
    "normal_matvec",
    "presence",
    "renumber",
    "reweigh",
    "rmatvec",
    "saga",
    "sdca",
    "sgd",
    "smoothing_bias",
    "squared_norms",
    "svmlight",
    "sweep",
    "table_gram",
    "total_difference",
    "total_loss",
    "weighted_gram",
]
