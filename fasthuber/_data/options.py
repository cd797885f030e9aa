"""Check a caller's options and a job's memory, and show warnings and progress to the caller.

scikit-learn's `check_scalar` would let NaN and booleans pass, and make `sgd` import scikit-learn.
"""

import contextlib
import math
import numbers
import sys
import warnings
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
# A process that has imported NumPy and SciPy is taken to have this much memory to spare.
_SURELY_FITTING_BYTES = 1 << 26


def number(
    name: str, value: Any, *, include_low: bool = False, low: float = 0.0, high: float = math.inf
) -> float:
    """Check for a finite number above `low` and at most `high`, and return it as a float.

    With `include_low`, the value may also equal `low`.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        value = float(value)
    except OverflowError:
        value = math.inf
    if not (
        math.isfinite(value) and (value >= low if include_low else value > low) and value <= high
    ):
        bounds = f"{'[' if include_low else '('}{low:g}, {high:g}{']' if high < math.inf else ')'}"
        raise ValueError(f"{name} must be a finite number in {bounds}, got {value!r}")
    return value


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value


def columns(name: str, value: Any, default: str) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(
            f"{name} must be {default!r} or a list of names or positions, got {value!r}"
        )
    return tuple(value)


def check_memory(count: int, what: str, bytes_each: int) -> None:
    """Refuse `count` items of `bytes_each` bytes if this process can't have so much memory."""
    needed = count * bytes_each
    if needed <= _SURELY_FITTING_BYTES:
        return
    import psutil

    limit = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # A container may have a limit, or "max".
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    reason = f"the limit with {limit / 1e9:.1f} GB of memory is {limit // bytes_each:,}"
    if needed <= limit:
        try:
            np.empty(needed, np.uint8)  # This touches no page, but meets any limit of the process.
            return
        except MemoryError:
            reason = "that is more than the limit on this process's memory leaves"
    raise ValueError(f"{count:,} {what} need {needed / 1e9:,.1f} GB: {reason}")


def seed(random_state: Any) -> int:
    """Draw a run's seed from `random_state`. NumPy's global generator is never read or advanced."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**63, dtype=np.int64))
    if random_state is not None and not isinstance(random_state, np.random.Generator):
        count("random_state", random_state, 0)
    return int(np.random.default_rng(random_state).integers(2**63))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the first frame outside this package."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == "fasthuber":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def public(cls: type[T]) -> type[T]:
    """Make pickles name a class as `fasthuber.Name`, so that its private module can move."""
    cls.__module__ = "fasthuber"
    return cls


class _NoBar:
    def update(self, count: int) -> None:
        pass


def progress_bar(verbose: Any, **settings: Any) -> AbstractContextManager[Any]:
    """Return a tqdm bar if `verbose` is true or positive, and else a bar that shows nothing."""
    if not (verbose if isinstance(verbose, bool) else count("verbose", verbose, 0)):
        return nullcontext(_NoBar())
    from tqdm.auto import tqdm

    return tqdm(desc="fasthuber", **settings)
