"""Cache kernels on disk, safely despite damage, full disks and processes that compile at once.

Numba keeps an index of a function's signatures, which two processes can overwrite so that a
signature points to another's code. Here each signature has a file of its own, which is written in
one step and checked when it is read. Any failure means that the kernel is compiled afresh.
"""

import contextlib
import hashlib
import os
import pickle
import uuid
from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

_DIGEST_BYTES = hashlib.sha256().digest_size


def _sources(folder: Any) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry.read_bytes()


@cache
def _fingerprint() -> str:
    """Hash all the source of `_kernels/`, with Numba's version and its switch for bounds checks.

    Numba's own key misses an edit to a helper in another file, and that switch.
    """
    kernels_package = __name__.rsplit(".", 2)[0]
    sources = b"".join(_sources(resources.files(kernels_package)))
    if not sources:
        raise FileNotFoundError("Without their source, stale kernels could not be recognised")
    settings = f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode()
    return hashlib.sha256(settings + sources).hexdigest()[:12]


class _Files:
    """The storage behind one function's cache, with the methods that Numba calls."""

    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem = Path(folder), stem

    def _path(self, key: Any) -> Path:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._stem}.{name}.nbc"

    def load(self, key: Any) -> Any:
        stored = self._path(key).read_bytes()
        digest, body = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return pickle.loads(body) if hashlib.sha256(body).digest() == digest else None

    def save(self, key: Any, data: Any) -> None:
        body = serialize.dumps(data)
        draft = self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(hashlib.sha256(body).digest() + body)
            os.replace(draft, self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def flush(self) -> None:
        """Do nothing. A file's name holds the source's hash, so a stale file is never read."""


class _Cache(caching.FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base)

    def load_overload(self, *args: Any, **named: Any) -> Any:
        with contextlib.suppress(Exception):
            return super().load_overload(*args, **named)

    def save_overload(self, *args: Any, **named: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*args, **named)


def keep_on_disk(dispatcher: Any) -> None:
    """Give a kernel a disk cache. Raise if its source is missing or no folder is writable."""
    # Numba names cache files after `__qualname__`, so this puts the fingerprint in their names.
    dispatcher.py_func.__qualname__ += f"_{_fingerprint()}"
    dispatcher._cache = _Cache(dispatcher.py_func)
