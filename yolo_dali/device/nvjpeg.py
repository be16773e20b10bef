"""JPEG decoding on the card's hardware engine. nvJPEG's other backends are not exact."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from yolo_dali.device.lane import Lane
from yolo_dali.errors import CardFailure, NotExact

HARDWARE_BACKEND = 3
OUTPUT_STORED_PLANES = 0


class Order(NamedTuple):
    """A baseline JPEG file, and where its stored planes go, back to back."""

    file: bytes
    address: int
    plane_sizes_hw: Sequence[tuple[int, int]]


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
        raise CardFailure(f"nvJPEG failed: {name} returned status {status}")


class Nvjpeg:
    """Threads share one, which fills the engine. It starts on its first use, in 0.4 s."""

    def __init__(self, lane: Lane) -> None:
        self._engine, self._state, self._lane = c_void_p(), c_void_p(), lane
        self._batch_size = 0
        self._busy = threading.Lock()

    def decode(self, orders: Sequence[Order]) -> None:
        count = len(orders)
        outputs = (_Planes * count)()
        for output, (_, address, plane_sizes_hw) in zip(outputs, orders, strict=True):
            for index, (height, width) in enumerate(plane_sizes_hw):
                output.addresses[index], output.pitches[index] = address, width
                address += height * width
        contents = (c_char_p * count)(*(order.file for order in orders))
        sizes = (c_size_t * count)(*(len(order.file) for order in orders))

        with self._busy:
            self._start()
            if count != self._batch_size:
                _call("nvjpegDecodeBatchedInitialize", self._engine, self._state, count, 1, OUTPUT_STORED_PLANES)
            self._batch_size = 0  # A failed batch leaves the state in need of initialising.
            try:
                stream = c_void_p(self._lane.handle)
                _call("nvjpegDecodeBatched", self._engine, self._state, contents, sizes, outputs, stream)
            finally:
                self._lane.wait()
            self._batch_size = count

    def release(self) -> None:
        with self._busy:
            if self._state:
                _call("nvjpegJpegStateDestroy", self._state)
                _call("nvjpegDestroy", self._engine)
            self._engine, self._state, self._batch_size = c_void_p(), c_void_p(), 0

    def _start(self) -> None:
        if not self._engine and (
            status := _library().nvjpegCreateEx(HARDWARE_BACKEND, None, None, 0, byref(self._engine))
        ):
            raise NotExact(f"this card offers no hardware JPEG engine (nvJPEG status {status})")
        if not self._state:
            _call("nvjpegJpegStateCreate", self._engine, byref(self._state))
