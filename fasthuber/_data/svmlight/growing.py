"""Build arrays of unknown length by appending to them, in memory or in .npy files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..._kernels.arrays import Array
from ..design import BLOCK_VALUES

# An array gets this multiple of the length that the files so far predict, so that a slightly
# denser remainder still fits.
_SPARE = 1.05
# Full arrays grow by at least this factor, so that growing costs little and wastes little.
_GROWTH = 1.25


class Growing:
    """An array that grows in place, so that it is never held twice."""

    def __init__(self, dtype: Any) -> None:
        self._array = np.empty(0, dtype)
        self.size = 0  # the number of entries in use

    def extend(self, values: Array, share: float) -> None:
        """Append `values`. `share` estimates the fraction of the final length that the array then
        has, and is 0 if that is unknown.
        """
        size = self.size + len(values)
        if size > len(self._array):
            room = int(size * (_SPARE / share if share else _GROWTH))
            if self.size:
                self._array.resize(max(room, int(size * _GROWTH)), refcheck=False)
            else:  # Memory that is taken at once comes in large pages, which fill far faster.
                self._array = np.empty(room, self._array.dtype)
        self._array[self.size : size] = values
        self.size = size

    def finished(self, dtype: Any = None, less: int = 0) -> Array:
        """Release the unused room, and return the array as `dtype`, with `less` subtracted."""
        self._array.resize(self.size, refcheck=False)
        if less:
            self._array -= less
        return self._array.astype(dtype or self._array.dtype, copy=False)


class GrowingFile:
    """The same in a .npy file. It is written and not mapped, so a full disk raises `OSError`."""

    def __init__(self, dtype: Any, path: Path, files: ExitStack) -> None:
        self._dtype, self._path, self._files = np.dtype(dtype), path, files
        self._file = files.enter_context(path.open("w+b"))
        self.size = 0
        self._write_header()

    def _write_header(self) -> None:
        """NumPy pads a header so that its length doesn't depend on that of the array."""
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self.size,)}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)

    def extend(self, values: Array, share: float) -> None:
        self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self.size += len(values)

    def finished(self, dtype: Any = None, less: int = 0) -> None:
        """Complete and close the file."""
        self._write_header()  # This leaves the file at its first value.
        if less or (dtype and dtype != self._dtype):
            new = GrowingFile(dtype or self._dtype, self._path.with_suffix(".new"), self._files)
            while block := self._file.read(BLOCK_VALUES * self._dtype.itemsize):
                new.extend(np.frombuffer(block, self._dtype) - less, 0.0)
            self._file.close()
            new.finished()
            new._path.replace(self._path)
        else:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()


@contextmanager
def new_files_in(folder: Path, names: list[str]) -> Iterator[Path]:
    """Yield a hidden folder, whose files `names` move to `folder` once all are whole.

    A failure or Ctrl-C leaves none of them. The last name moves last, so even a killed process
    leaves no set that looks complete.
    """
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise ValueError(
            f"memmap's folder {folder} already holds {taken[0]}: open those arrays with "
            "numpy.load, or give another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as hidden:
        yield Path(hidden)
        with ExitStack() as undo:
            for name in names:
                if Path(hidden, name).exists():
                    undo.callback((folder / name).unlink, missing_ok=True)
                    Path(hidden, name).replace(folder / name)
            undo.pop_all()
