"""Compute each operation on a block of rows in NumPy and SciPy.

These functions define the operations, run small jobs, and are what the compiled kernels are tested
against. `A` stands for X with a last column of ones, `s` for the rows' weights, and `r` for their
residuals.
"""

from .median import distribution
from .products import (
    border,
    mark_columns,
    matvec,
    normal_matvec,
    presence,
    renumber,
    rmatvec,
    sandwich,
    sandwich_diagonal,
    squared_norms,
    table_gram,
)
from .residuals import evaluate, follow, reweigh, smoothing_bias, total_difference, total_loss
from .small import fit_small
from .sweeps import gradient_pass, sweep

__all__ = [
    "border",
    "distribution",
    "evaluate",
    "fit_small",
    "follow",
    "gradient_pass",
    "mark_columns",
    "matvec",
    "normal_matvec",
    "presence",
    "renumber",
    "reweigh",
    "rmatvec",
    "sandwich",
    "sandwich_diagonal",
    "smoothing_bias",
    "squared_norms",
    "sweep",
    "table_gram",
    "total_difference",
    "total_loss",
]
