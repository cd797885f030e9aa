"""Implement the operations of `reference.py` in Numba, along with the loops that work row by row.

This is the only folder that imports Numba. A function that has the name of one in `reference.py`
takes and returns the same things. It lays out the scratch arrays, and calls a compiled kernel.
"""

from . import coordinates, draws, saga, sdca, sgd, svmlight
from .joint import sweep
from .median import distribution
from .passes import (
    evaluate,
    follow,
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
from .small import fit_groups, fit_small
from .tiles import border, gram_diagonal, table_gram, weighted_gram

__all__ = [
    "border",
    "coordinates",
    "distribution",
    "draws",
    "evaluate",
    "fit_groups",
    "fit_small",
    "follow",
    "gram_diagonal",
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
