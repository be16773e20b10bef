"""Sources that are held in memory, and the nameless files through which OpenCV and FFmpeg read them."""

import ctypes
import io
import os
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from yolo_dali.runtime.arguments import MAX_PIXELS

Content = bytes | bytearray | memoryview | BinaryIO | np.ndarray
CLOSE_ON_EXEC = 1

_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create  # conda's Python has no `os.memfd_create`.


@dataclass(eq=False)
class InMemory:
    """A file's bytes, or a BGR picture. `problem` says why they are not worth opening."""

    name: str
    content: bytes | np.ndarray = field(repr=False)
    problem: str = ""

    def __str__(self) -> str:
        return self.name


Source = str | InMemory


def is_content(value: object) -> bool:
    is_file = hasattr(value, "read") and not isinstance(value, os.PathLike)  # Some paths can read too.
    return is_file or _is_pil_image(value) or isinstance(value, (bytes, bytearray, memoryview, np.ndarray))


def snapshot(name: str, value: Any) -> InMemory:
    """Copies the content, so that the caller may reuse or close what it gave."""
    if _is_pil_image(value):
        value = _as_bgr(name, value)
    if isinstance(value, np.ndarray):
        if value.dtype == np.uint8 and value.ndim == 1:  # cv2.imencode gives a file's bytes in this form.
            return InMemory(name, value.tobytes())
        if value.dtype != np.uint8 or value.shape[2:] != (3,) or not value.size:
            raise ValueError(f"{name} must be BGR uint8 of shape (H, W, 3), got {value.dtype} of shape {value.shape}")
        if value.size > 3 * MAX_PIXELS:
            raise ValueError(f"{name} has the shape {value.shape}, and the limit is {MAX_PIXELS:,} pixels")
        return InMemory(name, np.array(value, order="C"))
    if isinstance(value, io.TextIOBase):
        raise TypeError(f"{name} is a text file object; open it with the mode 'rb'")
    return InMemory(name, bytes(value.read() if hasattr(value, "read") else value))


def _is_pil_image(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def _as_bgr(name: str, image: Any) -> np.ndarray:
    """Converts a PIL image, and turns it by its EXIF as a torch.hub model turns it."""
    from PIL import ImageOps

    if image.mode.startswith(("I", "F")):  # PIL would clip these at 255.
        raise ValueError(f"{name} is a PIL image of the mode {image.mode}; scale it to 8 bits first")
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))[..., ::-1]


class AsFile:
    """Gives a source a `path`, which is valid while this object lives. Those of one source share one copy."""

    def __init__(self, source: Source) -> None:
        if isinstance(source, str):
            self.path = source
        else:
            self._copy = _copies[source] = _copies.get(source) or _Copy(source.content)
            self.path = f"/dev/fd/{self._copy.descriptor}"


class _Copy:
    def __init__(self, content: Any) -> None:
        self.descriptor = _memfd_create(b"yolo_dali", CLOSE_ON_EXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(content)


_copies: weakref.WeakValueDictionary[InMemory, _Copy] = weakref.WeakValueDictionary()
