"""A CUDA stream of our own, which never waits for the caller's work."""

from __future__ import annotations

from ctypes import c_void_p

from cuda.bindings import driver as cuda

from yolo_dali.device.driver import call_briefly, check


class Lane:
    def __init__(self) -> None:
        self.handle = int(check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        flags = cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._done = check(cuda.cuEventCreate(flags))
        self._rows = cuda.CUDA_MEMCPY2D()
        self._rows.srcMemoryType = self._rows.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        self._copy_arguments = c_void_p(self._rows.getPtr()), c_void_p(self.handle)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        check(cuda.cuMemcpyAsync(destination, source, nbytes, self.handle))

    def clear(self, destination: int, nbytes: int) -> None:
        check(cuda.cuMemsetD8Async(destination, 0, nbytes, self.handle))

    def copy_rows(self, destination: int, source: int, source_pitch: int, size_hw: tuple[int, int]) -> None:
        """Copies on the device, dropping the padding at the end of each row."""
        rows = self._rows
        rows.dstDevice, rows.srcDevice, rows.srcPitch = destination, source, source_pitch
        rows.Height, rows.WidthInBytes = size_hw
        rows.dstPitch = size_hw[1]
        call_briefly("cuMemcpy2DAsync_v2", *self._copy_arguments)

    def wait(self) -> None:
        """Sleeps until the stream is idle. Synchronising the stream itself would spin."""
        call_briefly("cuEventRecord", c_void_p(int(self._done)), c_void_p(self.handle))
        check(cuda.cuEventSynchronize(self._done))

    def close(self) -> None:
        cuda.cuStreamSynchronize(self.handle)  # After a failure, work may still be queued.
        cuda.cuEventDestroy(self._done)
        cuda.cuStreamDestroy(self.handle)
