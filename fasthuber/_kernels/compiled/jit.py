"""The one home of compiler options.

Kernels are compiled without Numba's runtime, so they can neither allocate nor count references:
callers pass every output and scratch array. They return a scalar or nothing, because Ctrl-C
turns into a SystemError while Numba boxes a tuple that holds an array.

Fast-math flags are set on every function, since a helper would inherit its first caller's.
`nnan` is never among them: it would fold away the checks for NaN.

With `NUMBA_DISABLE_JIT=1`, all that is defined through this module runs as plain Python.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import intrinsic, overload, register_jitable

F = TypeVar("F", bound=Callable[..., Any])

IN_ORDER = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract"}}
ANY_ORDER = {**IN_ORDER, "fastmath": {"contract", "reassoc", "nsz"}}
_ENTRY_POINT: dict[str, Any] = {"no_cfunc_wrapper": True, "nogil": True}
_INTERNAL: dict[str, Any] = {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}
with contextlib.suppress(Exception):
    from .pipelines import HelperCompiler, KernelCompiler

    _ENTRY_POINT["pipeline_class"] = KernelCompiler
    _INTERNAL["pipeline_class"] = HelperCompiler
_INLINED = {**_INTERNAL, "forceinline": True}

uint = np.uint64  # An unsigned subscript saves the test for wrap-around.
signed: Any = np.int64  # In a kernel, int() would keep an unsigned type.


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes so many objects that the collector would scan the whole program's, twice."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_fallback(compile_for: Callable[[Any], Any], signature: Any) -> Any:
    """Compile, and if the short pipelines fail, do so again with Numba's own."""
    compiler = _ENTRY_POINT.get("pipeline_class")
    if compiler and compiler.is_enabled:
        try:
            return compile_for(signature)
        except Exception:
            compiler.is_enabled = False
    return compile_for(signature)


def _compile(function: Any, options: dict[str, Any]) -> Any:
    if numba.config.DISABLE_JIT:
        return np.errstate(all="ignore")(function)  # Compiled arithmetic wraps in silence.
    dispatcher = numba.njit(**_ENTRY_POINT, **options)(function)
    dispatcher.compile = _collector_paused()(partial(_with_fallback, dispatcher.compile))
    # The cache rests on Numba's private API and on source files, which a frozen program lacks.
    # Whatever goes wrong with it, the kernel can still be compiled in each process.
    with contextlib.suppress(Exception):
        from .cache import keep_on_disk

        keep_on_disk(dispatcher)
    return dispatcher


def kernel(function: F) -> F:
    """Compile an entry point on first use. It releases the GIL and is cached on disk."""
    return _compile(function, IN_ORDER)


def summing_kernel(function: F) -> F:
    """A `kernel` whose sums may be reordered into vector lanes. Not for loops that gather."""
    return _compile(function, ANY_ORDER)


def helper(function: F) -> F:
    """A function that kernels inline, and that stays plain Python for everyone else."""
    return register_jitable(**IN_ORDER, **_INLINED)(function)


def routine(function: F) -> F:
    """A long loop that kernels call, with sums in any order. Not inlined, it compiles once."""
    return register_jitable(**ANY_ORDER, **_INTERNAL, forceinline=False)(function)


def _dispatch_on_first(choose: Callable[[type], Any], options: dict[str, Any]) -> Any:
    def dispatch(first: Any, *rest: Any) -> Any:
        return choose(type(first))(first, *rest)

    @overload(dispatch, jit_options={**_INLINED, **options}, strict=False)
    def typed(first: Any, *rest: Any) -> Any:
        return choose(first.instance_class)

    return dispatch


def by_type(kinds: dict[type, Any], options: dict[str, Any] = IN_ORDER) -> Any:
    """One name for several functions, chosen at compile time by the first argument's class."""
    return _dispatch_on_first(kinds.get, options)


def method_named(name: str) -> Any:
    """A function that calls this method of its first argument, which is a named tuple."""
    return _dispatch_on_first(lambda kind: getattr(kind, name), IN_ORDER)


def compile_as(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Where a kernel calls `function`, inline `replacement` instead."""
    overload(function, jit_options={**IN_ORDER, **_INLINED}, strict=False)(lambda *_: replacement)


def in_llvm(typer: Any) -> Callable[[F], F]:
    """Compile the decorated function from `typer`'s LLVM IR. Its own body states what that does."""
    return lambda function: function if numba.config.DISABLE_JIT else intrinsic(typer)
