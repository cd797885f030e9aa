"""Choose the back end that does a job's arithmetic: NumPy for small jobs, Numba for large ones.

Unless the environment variable FASTHUBER_BACKEND names one, the choice depends on the data's shape
alone. It never depends on Numba's cache or on earlier calls, so a repeated call gives the same
bits.
"""

import os
from functools import cache
from types import ModuleType

from . import reference

_VARIABLE = "FASTHUBER_BACKEND"
# Up to this many values, a fit in NumPy takes a few milliseconds more than a compiled one, where
# compiling takes seconds.
_SMALL_JOB_VALUES = 300_000
_VALUES_PER_ROW = 4  # A row's residual costs NumPy as much as this many values of X do.
# NumPy multiplies a dense copy faster than SciPy multiplies CSR, if the copy has at most this many
# values for each stored value.
COPY_VALUES_PER_STORED = 5
_SPARSE_COST = 2  # A value of a sparser matrix costs SciPy as much as this many dense values do.


def is_small_job(rows: int, columns: int, stored_values: int) -> bool:
    """Tell whether NumPy is quick enough, by counting the work in values of a dense matrix."""
    is_sparse = rows * columns > COPY_VALUES_PER_STORED * stored_values
    values = stored_values * (_SPARSE_COST if is_sparse else 1)
    return values + _VALUES_PER_ROW * rows <= _SMALL_JOB_VALUES


def should_compile(large_job: bool) -> bool:
    """Large jobs run compiled kernels, unless the environment names a back end."""
    named = os.environ.get(_VARIABLE, "")
    if named not in ("", "numpy", "numba"):
        raise ValueError(f"{_VARIABLE} must be 'numpy' or 'numba', got {named!r}")
    return named == "numba" if named else large_job


@cache
def kernels_of(compiled: bool) -> ModuleType:
    """Return the module of a back end's operations. Numba is imported only when it is needed."""
    return compiled_kernels() if compiled else reference


@cache
def compiled_kernels() -> ModuleType:
    """Import and return the Numba back end.

    Methods that work row by row have no NumPy form, so they call this whatever the job's size.
    """
    from . import compiled

    return compiled
