"""The one home of compiler options and of the disk cache.

Kernels are compiled without Numba's runtime, so they can neither allocate nor count references:
callers pass every output and scratch array. They return a scalar or nothing, because Ctrl-C
turns into a SystemError while Numba boxes a tuple that holds an array.

Fast-math flags are set on every function, since a helper would inherit its first caller's.
`nnan` is never among them: it would fold away the checks for NaN.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

IN_ORDER = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract"}}
ANY_ORDER = {**IN_ORDER, "fastmath": {"contract", "reassoc", "nsz"}}
INLINE = {"forceinline": True}


def _fingerprint() -> str:
    """Numba's cache key misses callees in other files and the bounds-check switch."""
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


_FINGERPRINT = _fingerprint()


def _compile(function: Any, options: dict[str, Any]) -> Any:
    function.__qualname__ += f"_{_FINGERPRINT}"
    with contextlib.suppress(RuntimeError):  # raised where no cache folder is writable
        return numba.njit(cache=True, nogil=True, **options)(function)
    return numba.njit(nogil=True, **options)(function)


def kernel(function: F) -> F:
    """Compile an entry point on first use. It releases the GIL and is cached on disk."""
    return _compile(function, IN_ORDER)


def summing_kernel(function: F) -> F:
    """A `kernel` whose sums may be reordered into vector lanes. Not for loops that gather."""
    return _compile(function, ANY_ORDER)


def helper(function: F) -> F:
    """A function that kernels inline, and that stays plain Python for everyone else."""
    return register_jitable(**IN_ORDER, **INLINE)(function)
