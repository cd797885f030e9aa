"""Draw a progress bar with tqdm, for callers who ask for one with `verbose`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import options


class _NoBar:
    def update(self, count: int) -> None:
        pass


def progress_bar(verbose: Any, **settings: Any) -> AbstractContextManager[Any]:
    """Return a tqdm bar if `verbose` is true or positive, and else a bar that shows nothing."""
    if not (verbose if isinstance(verbose, bool) else options.count("verbose", verbose, 0)):
        return nullcontext(_NoBar())
    from tqdm.auto import tqdm

    return tqdm(desc="fasthuber", **settings)
