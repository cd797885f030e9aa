"""A path or a binary file, as blocks of whole lines."""

import bz2
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..._kernels.compiled.decimals import WORD_BYTES
from ..progress import progress_bar

MOST_LINE = 1 << 28  # A line may have this many bytes, which is room for over ten million values.
_BLOCK_BYTES = 1 << 19  # This much text takes a millisecond to parse, and stays in the cache.
_PADDING = b" " * WORD_BYTES
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class LongLine(Exception):
    """A line is too long. The exception's argument is how that line starts."""


def check_source(source: Any) -> None:
    if not (isinstance(source, str | os.PathLike) or hasattr(source, "read")):
        raise TypeError(
            f"source must be a path or a binary file object, got {type(source).__name__}"
        )


def _reads(source: Any, verbose: Any) -> Iterator[tuple[bytes, float]]:
    """Each with the share of the file so far, or 0. The bar counts the bytes on disk."""
    with ExitStack() as stack:
        file, raw, total, damage = source, None, None, [EOFError, zlib.error, lzma.LZMAError]
        if not hasattr(source, "read"):
            file = raw = stack.enter_context(open(source, "rb"))
            total = os.fstat(raw.fileno()).st_size or None
            if decompressor := _DECOMPRESSORS.get(Path(source).suffix.lower()):
                file, damage = stack.enter_context(decompressor(raw)), [*damage, OSError]
        bar = stack.enter_context(progress_bar(verbose, total=total, unit="B", unit_scale=True))
        done = 0
        while True:
            try:
                block = file.read(_BLOCK_BYTES)
            except tuple(damage) as error:
                raise ValueError(f"The compressed file is truncated or damaged: {error}") from error
            if isinstance(block, str):
                raise TypeError("source is open as text: open it with mode 'rb'")
            if not block:
                return
            now = raw.tell() if raw and total else done + len(block)
            bar.update(now - done)
            done = now
            yield block, done / total if total else 0.0


def whole_lines(source: Any, verbose: Any) -> Iterator[tuple[bytes, float]]:
    """Blocks as the kernel needs them, each with the share of the file so far, or 0."""
    started: list[Any] = []
    length = 0
    for block, share in _reads(source, verbose):
        # A return at the very end may be the first half of a line end.
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, len(block) - 1)) + 1
        if (
            length + (len(block) if not end else min(block.find(b"\n") % len(block), end))
            > MOST_LINE
        ):
            raise LongLine(bytes(started[0][:100]))
        if end:
            view = memoryview(block)
            yield (
                b"".join([*started, view[:end], b"\n" * (block[end - 1 : end] == b"\r"), _PADDING]),
                share,
            )
            started, length = [view[end:]] * (end < len(block)), len(block) - end
        else:
            started.append(block)
            length += len(block)
    if length:
        yield b"".join([*started, b"\n", _PADDING]), 0.0
