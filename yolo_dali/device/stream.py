"""A CUDA stream of our own, which never waits for the caller's work."""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any

from cuda.bindings import driver as cuda

from yolo_dali.device.driver import check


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
