"""The CUDA driver: its libraries, its errors and its streams."""

import ctypes
import functools
from ctypes import c_void_p
from typing import Any

from cuda.bindings import driver as cuda

from yolo_dali.runtime.errors import CardFailure, NotExact

CUDA_LIBRARY, VIDEO_LIBRARY = "libcuda.so.1", "libnvcuvid.so.1"

# The `Driver` of driver.h.
FUNCTION_NAMES = (
    "cuMemcpy2DAsync_v2", "cuEventRecord", "cuEventSynchronize", "cuvidGetDecoderCaps",
    "cuvidCreateVideoParser", "cuvidParseVideoData", "cuvidDestroyVideoParser",
    "cuvidCreateDecoder", "cuvidDestroyDecoder", "cuvidDecodePicture", "cuvidGetDecodeStatus",
    "cuvidMapVideoFrame64", "cuvidUnmapVideoFrame64",
)  # fmt: skip

Functions = ctypes.Array


def check(result: tuple[Any, ...]) -> Any:
    """Unpacks the (status, value) pair that every binding returns."""
    status, *values = result
    if status:
        raise CardFailure.of(f"CUDA call failed: {status.name}")
    return values[0] if values else None


def cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA version that the driver supports, or None without a driver. It starts no CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(CUDA_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


@functools.cache
def video_functions() -> Functions:
    """Returns the table of functions through which the core calls the driver."""
    try:
        video, cuda = ctypes.CDLL(VIDEO_LIBRARY), ctypes.CDLL(CUDA_LIBRARY)
    except OSError:
        raise NotExact(
            f"the driver's video library, {VIDEO_LIBRARY}, is missing; in a container, "
            "set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        ) from None
    found = [getattr(video if name.startswith("cuvid") else cuda, name) for name in FUNCTION_NAMES]
    return (ctypes.c_void_p * len(found))(*(ctypes.cast(function, ctypes.c_void_p) for function in found))


class CudaStream:
    def __init__(self) -> None:
        self.handle = int(check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        flags = cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.event = int(check(cuda.cuEventCreate(flags)))

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        check(cuda.cuMemcpyAsync(destination, source, nbytes, self.handle))

    def copy_from_dali(self, destination: int, outputs: Any) -> None:
        outputs.copy_to_external(c_void_p(destination), cuda_stream=c_void_p(self.handle), non_blocking=True)

    def clear(self, destination: int, nbytes: int) -> None:
        check(cuda.cuMemsetD8Async(destination, 0, nbytes, self.handle))

    def wait(self) -> None:
        """Sleeps until the stream is idle. Synchronising the stream itself would spin."""
        check(cuda.cuEventRecord(self.event, self.handle))
        check(cuda.cuEventSynchronize(self.event))

    @staticmethod
    def destroy(handle: int, event: int) -> None:
        cuda.cuStreamSynchronize(handle)  # After a failure, work may still be queued.
        cuda.cuEventDestroy(event)
        cuda.cuStreamDestroy(handle)
