"""Implement the operations of `reference/` in Numba, along with the loops that work row by row.

This is the only folder that imports Numba. A function that has the name of one in `reference/`
takes and returns the same things. It lays out the scratch arrays, and calls a compiled kernel.
"""

from . import batches, coordinates, draws, finite_sum, many, saga, sdca, sgd, svmlight, turns
from .histogram import distribution
from .moments import border, sandwich, sandwich_diagonal, table_gram
from .passes import (
    gradient_pass,
    mark_columns,
    matvec,
    normal_matvec,
    presence,
    renumber,
    rmatvec,
    squared_norms,
)
from .residuals import evaluate, follow, reweigh, smoothing_bias, total_difference, total_loss
from .small import fit_small
from .sweeps import sweep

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
    "many",
    "mark_columns",
    "matvec",
    "normal_matvec",
    "presence",
    "renumber",
    "reweigh",
    "rmatvec",
    "saga",
    "sandwich",
    "sandwich_diagonal",
    "sdca",
    "sgd",
    "smoothing_bias",
    "squared_norms",
    "svmlight",
    "sweep",
    "table_gram",
    "total_difference",
    "total_loss",
    "turns",
]
