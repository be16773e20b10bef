"""Calls to the CUDA driver and NVRTC, and their errors."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from cuda.bindings import driver as cuda


def check(result: tuple[Any, ...]) -> Any:
    """Unpacks the (status, value) pair that every binding returns."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if values else None


@functools.cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL("libcuda.so.1")


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver is made for, or None where there is no driver. It starts no CUDA."""
    version = ctypes.c_int()
    try:
        _library().cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def call_briefly(name: str, *arguments: object) -> None:
    """Keeps the interpreter lock, which the bindings hand over. For calls that only queue work."""
    if status := getattr(_library(), name)(*arguments):
        check((cuda.CUresult(status),))
