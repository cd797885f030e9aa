"""One progress bar, drawn by tqdm, for callers who ask for it with `verbose`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import options


class _NoBar:
    def update(self, count: int) -> None:
        pass


def progress_bar(verbose: Any, **settings: Any) -> AbstractContextManager[Any]:
    """tqdm's, or one that shows nothing unless `verbose`."""
    if not (verbose if isinstance(verbose, bool) else options.count("verbose", verbose, 0)):
        return nullcontext(_NoBar())
    from tqdm.auto import tqdm

    return tqdm(desc="fasthuber", **settings)
