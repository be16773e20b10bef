"""JPEG decoding on the card's hardware engine. nvJPEG's other backends are not exact."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from yolo_dali.device.lane import Lane
from yolo_dali.device.recycler import Recycler
from yolo_dali.render.pictures import NotExact, Picture, PixelFormat

HARDWARE_BACKEND = 3
OUTPUT_STORED_PLANES = 0


class _Planes(ctypes.Structure):
    _fields_ = (("addresses", c_void_p * 4), ("pitches", c_size_t * 4))


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except DynamicLibNotFoundError:
        raise NotExact("the nvJPEG library is missing; reinstall DALI with its dependencies") from None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise NotExact(f"nvJPEG failed: {name} returned status {status}")


class Nvjpeg:
    """A `JpegDecoder`. One fills the engine, and it takes 0.4 s to start, so a card keeps its own."""

    def __init__(self, recycler: Recycler) -> None:
        self._engine, self._state = c_void_p(), c_void_p()
        if status := _library().nvjpegCreateEx(HARDWARE_BACKEND, None, None, 0, byref(self._engine)):
            raise NotExact(f"this card offers no hardware JPEG engine (nvJPEG status {status})")
        _call("nvjpegJpegStateCreate", self._engine, byref(self._state))
        self._lane, self._recycler = Lane(), recycler
        self._batch_size = 0
        self._busy = threading.Lock()

    def decode(self, files: Sequence[tuple[bytes, PixelFormat]]) -> list[Picture]:
        count = len(files)
        pictures, outputs = [], (_Planes * count)()
        for output, (_, pixels) in zip(outputs, files, strict=True):
            pictures.append(self._recycler.picture(pixels))
            address = pictures[-1].planes.data_ptr()
            for index, (height, width) in enumerate(pixels.plane_sizes_hw):
                output.addresses[index], output.pitches[index] = address, width
                address += height * width
        contents = (c_char_p * count)(*(data for data, _ in files))
        sizes = (c_size_t * count)(*(len(data) for data, _ in files))

        with self._busy:
            if count != self._batch_size:
                _call("nvjpegDecodeBatchedInitialize", self._engine, self._state, count, 1, OUTPUT_STORED_PLANES)
            self._batch_size = 0  # A failed batch leaves the state in need of initialising.
            try:
                stream = c_void_p(self._lane.handle)
                _call("nvjpegDecodeBatched", self._engine, self._state, contents, sizes, outputs, stream)
            finally:
                self._lane.wait()
            self._batch_size = count
        return pictures
