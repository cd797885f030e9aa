"""Renumber the used columns of a sparse matrix, so that the empty ones cost nothing.

Hashing leaves most columns empty. A fit sees only the used ones, in which some row stores a value.
`used` lists their numbers in X. It is None if X stays as it is.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from .._kernels.arrays import Array, frozen
from .._kernels.backend import is_small_job, kernels_of, should_compile
from .._kernels.layouts import Csr, Renumbered, ranks_of
from .design import BLOCK_VALUES, Design
from .layouts.csr import Sparse
from .pool import Pool

_FIRST_VALUES = 1 << 14  # These few values usually show that narrow data has no empty column.


def _kernels(X: Design) -> Any:
    return kernels_of(should_compile(not is_small_job(X.n, X.d, X.stored)))


def _stretches(X: Design) -> list[slice]:
    """Cut the stored values into stretches so short that Ctrl-C acts quickly."""
    start, stop = int(X.rows.indptr[0]), int(X.rows.indptr[-1])
    return [slice(k, min(k + BLOCK_VALUES, stop)) for k in range(start, stop, BLOCK_VALUES)]


def used_columns(X: Design, known: Array | None = None) -> Array | None:
    """List the columns that X uses or that are `known` already. Return None if those are all.

    They keep their order. Putting the frequent ones first saves under a tenth of an epoch's time.
    """
    if not isinstance(X, Sparse) or X.factors:
        return None
    first = X.rows.indices[int(X.rows.indptr[0]) : int(X.rows.indptr[-1])][:_FIRST_VALUES]
    if X.d <= len(first) and len(np.unique(first)) == X.d:
        return None
    is_used = np.zeros(X.d, bool)
    for part in _stretches(X):
        _kernels(X).mark_columns(X.rows.indices[part], is_used)
    if known is not None:
        is_used[known] = True
    is_used[0] |= not is_used.any()  # A fit needs a column, even if X stores nothing.
    return None if is_used.all() else np.flatnonzero(is_used)


def renumbered(X: Design, used: Array | None, pool: Pool) -> Design:
    """Return X with only the columns `used`, which include all that it stores.

    The values are never copied. The indices are, unless they lie in a file.
    """
    if used is None:
        return X
    data, indices, indptr = X.rows
    ranks = ranks_of(used, X.d)
    if X.mapped:
        return replace(X, rows=Renumbered(data, indices, indptr, ranks), d=len(used))
    kernels, new = _kernels(X), np.empty(len(indices), np.uint32)
    list(pool.map(lambda part: kernels.renumber(indices[part], ranks, new[part]), _stretches(X)))
    return replace(X, rows=Csr(data, frozen(new), indptr), d=len(used))
