"""Read paths, folders and binary files in blocks of whole lines, decompressing them if needed."""

import bz2
import gzip
import lzma
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..._kernels.compiled.decimals import WORD_BYTES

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


def files_of(source: Any) -> list[Any]:
    """List the paths or the file object that `source` names. A missing path is refused at once."""
    if hasattr(source, "read"):
        return [source]
    paths = list(source) if isinstance(source, list | tuple) else [source]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                "source must be a path, a list of paths or a binary file object, "
                f"got {type(path).__name__}"
            )
    files = []
    for path in map(Path, paths):
        if not stat.S_ISDIR(path.stat().st_mode):
            files.append(path)
            continue
        # Spark and Hadoop give these prefixes to their markers and checksums.
        for part in sorted(p for p in path.iterdir() if not p.name.startswith((".", "_"))):
            if part.is_dir():
                raise ValueError(f"{part} is a folder within a folder: give a list of the files")
            files.append(part)
    if not files:
        raise ValueError(f"source has no files: {source!r}")
    return files


def total_bytes(files: list[Any]) -> int | None:
    """Return the files' size on disk, or None if that is unknown."""
    return sum(file.stat().st_size for file in files if isinstance(file, Path)) or None


def _raw_blocks(source: Any) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of decompressed bytes, which may end in the middle of a line.

    Each comes with the number of bytes that have been read, before any decompression.
    """
    with ExitStack() as stack:
        file, compressed = source, None
        damage_errors = [EOFError, zlib.error, lzma.LZMAError]
        if isinstance(source, Path):
            file = stack.enter_context(source.open("rb"))
            decompressor = _DECOMPRESSORS.get(source.suffix.lower())
            if decompressor and file.peek(1):
                compressed, file = file, stack.enter_context(decompressor(file))
                damage_errors.append(OSError)  # gzip and bz2 report bad data in this way.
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
            done = compressed.tell() if compressed and compressed.seekable() else done + len(block)
            yield block, done


def whole_lines(source: Any) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of whole lines, each ending in a line feed and the parser's padding.

    Each comes with the number of bytes that have been read, before any decompression.
    """
    pending: list[Any] = []  # the parts of a line whose end has not been read yet
    pending_bytes = 0
    for block, done in _raw_blocks(source):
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
            yield b"".join([*pending, view[:end], missing_feed, _PADDING]), done
            pending = [view[end:]] if end < len(block) else []
            pending_bytes = len(block) - end
        else:
            pending.append(block)
            pending_bytes += len(block)
    if pending_bytes:
        yield b"".join([*pending, b"\n", _PADDING]), done
