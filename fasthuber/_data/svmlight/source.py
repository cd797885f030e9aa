"""Read a path or a binary file in blocks of whole lines, decompressing it if needed."""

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
# The parser reads several bytes at once, so each block needs this many blanks after its end.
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


def _raw_blocks(source: Any, verbose: Any) -> Iterator[tuple[bytes, float]]:
    """Yield blocks of decompressed bytes, which may end in the middle of a line.

    Each comes with the share of the file that has been read, or 0 if its size is unknown. For a
    path, that share and the progress bar count the bytes on disk, before decompression.
    """
    with ExitStack() as stack:
        file = source
        on_disk = total = None
        damage_errors = [EOFError, zlib.error, lzma.LZMAError]
        if not hasattr(source, "read"):
            file = on_disk = stack.enter_context(open(source, "rb"))
            total = os.fstat(on_disk.fileno()).st_size or None
            if decompressor := _DECOMPRESSORS.get(Path(source).suffix.lower()):
                file = stack.enter_context(decompressor(on_disk))
                damage_errors.append(OSError)  # gzip and bz2 report bad data in this way.
        bar = stack.enter_context(progress_bar(verbose, total=total, unit="B", unit_scale=True))
        done = 0
        while True:
            try:
                block = file.read(_BLOCK_BYTES)
            except tuple(damage_errors) as error:
                raise ValueError(f"The compressed file is truncated or damaged: {error}") from error
            if isinstance(block, str):
                raise TypeError("source is open as text: open it with mode 'rb'")
            if not block:
                return
            position = on_disk.tell() if on_disk and total else done + len(block)
            bar.update(position - done)
            done = position
            yield block, done / total if total else 0.0


def whole_lines(source: Any, verbose: Any) -> Iterator[tuple[bytes, float]]:
    """Yield blocks of whole lines, each ending in a line feed and the parser's padding.

    Each comes with the share of the file that has been read, or 0 if that is unknown.
    """
    pending: list[Any] = []  # the parts of a line whose end has not been read yet
    pending_bytes = 0
    for block, share in _raw_blocks(source, verbose):
        # `end` follows the block's last line end, and is 0 if it has none. A carriage return at
        # the very end doesn't count, since its line feed may be in the next block.
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, len(block) - 1)) + 1
        continued_bytes = len(block)  # at most this much of the block continues the pending line
        if end:
            first_feed = block.find(b"\n")
            continued_bytes = first_feed if first_feed >= 0 else end
        if pending_bytes + continued_bytes > MOST_LINE:
            raise LongLine(bytes(pending[0][:100]))
        if end:
            view = memoryview(block)
            missing_feed = b"\n" if block[end - 1 : end] == b"\r" else b""
            yield b"".join([*pending, view[:end], missing_feed, _PADDING]), share
            pending = [view[end:]] if end < len(block) else []
            pending_bytes = len(block) - end
        else:
            pending.append(block)
            pending_bytes += len(block)
    if pending_bytes:
        yield b"".join([*pending, b"\n", _PADDING]), 0.0
