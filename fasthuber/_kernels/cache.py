"""Numba's disk cache, made safe against damage, full disks and processes that compile at once.

Numba keeps an index of a function's signatures, which two processes can overwrite so that a
signature points to another's code. Here each signature has a file of its own, which is written in
one step and checked when it is read. Any failure means that the kernel is compiled afresh.
"""

import contextlib
import hashlib
import os
import pickle
import uuid
from importlib import resources
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

_DIGEST = hashlib.sha256().digest_size


def _fingerprint() -> str:
    """Numba's own key misses callees in other files, and the switch for bounds checks."""
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    for file in sorted(resources.files(__package__).iterdir(), key=lambda file: file.name):
        if file.name.endswith((".py", ".pyc")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


FINGERPRINT = _fingerprint()


class _Files:
    """The storage behind one function's cache, with the methods that Numba calls."""

    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem = Path(folder), stem

    def _path(self, key: Any) -> Path:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._stem}.{name}.nbc"

    def load(self, key: Any) -> Any:
        stored = self._path(key).read_bytes()
        digest, body = stored[:_DIGEST], stored[_DIGEST:]
        return pickle.loads(body) if hashlib.sha256(body).digest() == digest else None

    def save(self, key: Any, data: Any) -> None:
        body, draft = serialize.dumps(data), self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(hashlib.sha256(body).digest() + body)
            os.replace(draft, self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def flush(self) -> None:
        """Files are never stale, since their names hold the fingerprint."""


class _Cache(caching.FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)


def keep_on_disk(dispatcher: Any) -> None:
    with contextlib.suppress(RuntimeError, OSError):  # no folder is writable
        dispatcher._cache = _Cache(dispatcher.py_func)
