"""Writes files so that each is left either whole or as it was."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
from array import array
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import BinaryIO

from yolo_dali.runtime import core

File = tuple[str, bytes]

_write_files = core.function("write_files", c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p, waits=True)


def write(files: Sequence[File]) -> None:
    """Writes the files, and makes the folders that they need."""
    for folder in {path.rpartition("/")[0] for path, _ in files}:
        os.makedirs(folder, exist_ok=True)
    strings, error = c_char_p * len(files), c_int()
    paths, contents = strings(*(os.fsencode(path) for path, _ in files)), strings(*(data for _, data in files))
    sizes = array("q", [len(data) for _, data in files])
    if (written := _write_files(paths, contents, sizes.buffer_info()[0], len(files), ctypes.byref(error))) < len(files):
        raise OSError(error.value, os.strerror(error.value), files[written][0])


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a draft, which takes the file's place once it is whole."""
    with open(draft := path.with_suffix(".new"), "wb") as file:
        yield file
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(path, draft)
    draft.replace(path)


def append_lines(path: Path, lines: bytes, headings: bytes = b"") -> None:
    """Appends to a file that several ranks share. Half a line that a killed rank has left is dropped first."""
    with open(path, "a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
                size = content.rfind(b"\n") + 1
            file.truncate(size)
        rest = memoryview(lines if size else headings + lines)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from None
