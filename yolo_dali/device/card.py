"""One GPU, as the rest of the package sees it.

One rule keeps its memory safe across threads and streams: whoever queues work on a buffer waits
for that work before passing the buffer on or dropping it. Only `lend` lets a buffer out of that rule.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from cuda.bindings import driver as cuda
from nvidia.dali.backend import ReleaseUnusedMemory

from yolo_dali.device import kernel, nvjpeg
from yolo_dali.device.driver import check
from yolo_dali.device.engines import JpegDecoder, VideoDecoder, VideoLimits
from yolo_dali.device.lane import Lane
from yolo_dali.device.recycler import Recycler
from yolo_dali.once import once
from yolo_dali.render.pictures import NotExact, Pixels
from yolo_dali.video import nvdec

# What the card raises when it cannot go on: torch, DALI and the driver all use RuntimeError.
CARD_FAILURES = (NotExact, RuntimeError, MemoryError)


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = torch.cuda.get_device_name(device)
        self._context = check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(device.index))))
        self.recycler = Recycler(self.empty)
        os.register_at_fork(after_in_child=_skip_native_exit_handlers)
        with self._current():
            # torch pools memory per stream. Allocating on one stream gives all threads one pool.
            self._pool = torch.cuda.ExternalStream(Lane().handle, device)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Wrap all use of `empty`, lanes and decoders in this."""
        with self._current(), torch.cuda.stream(self._pool):
            yield

    def empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return host.to(self.device)

    def gather(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        """The flat buffers, back to back in one."""
        if len(buffers) == 1:
            return buffers[0]
        packed = torch.cat(list(buffers))
        self._pool.synchronize()
        return packed

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def pinned_array(self, nbytes: int) -> Pixels:
        """Unlike torch's pinned memory, this goes back to the system when it is dropped."""
        address = check(cuda.cuMemHostAlloc(nbytes, cuda.CU_MEMHOSTALLOC_PORTABLE))
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        weakref.finalize(memory, self._unpin, address).atexit = False
        return np.asarray(memory)

    def lend(self, buffer: torch.Tensor) -> None:
        """Keeps a buffer from reuse until the caller's current stream has finished with it."""
        buffer.record_stream(torch.cuda.current_stream(self.device))

    def mark_default_stream(self) -> Callable[[], bool]:
        """Returns a test of whether the work that is now queued on the default stream has run."""
        if not cuda.cuStreamQuery(0)[0]:
            return lambda: True
        event = check(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))

        def has_run() -> bool:
            return not cuda.cuEventQuery(event)[0]

        weakref.finalize(has_run, cuda.cuEventDestroy, event).atexit = False
        check(cuda.cuEventRecord(event, 0))
        return has_run

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def release_cache(self) -> None:
        with self._current():
            torch.cuda.empty_cache()
            ReleaseUnusedMemory()

    def lane(self) -> Lane:
        return Lane()

    def launch(self, jobs: Sequence[kernel.Job], stream: int | None = None, repeats: int = 1) -> None:
        """Queues jobs of one kind on a stream, by default torch's current one."""
        if stream is None:
            stream = torch.cuda.current_stream(self.device).cuda_stream
        with self._current():
            function = _load_kernel(self.device, jobs[0].source)
            for blocks, count, argument in list(kernel.launches(jobs)) * repeats:
                arguments = (ctypes.c_char_p * 1)(argument)
                shape = (blocks, count, 1, kernel.THREADS_PER_BLOCK, 1, 1)
                check(cuda.cuLaunchKernel(function, *shape, 0, stream, ctypes.addressof(arguments), 0))

    def video_limits(self, codec: str) -> VideoLimits:
        return nvdec.video_limits(codec)

    def video_decoder(self, live: bool = False) -> VideoDecoder:
        return nvdec.Nvdec(self.lane(), self.recycler, live)

    def jpeg_decoder(self) -> JpegDecoder:
        return nvjpeg.Nvjpeg(self.recycler)

    def _unpin(self, address: int) -> None:
        with self._current():
            check(cuda.cuMemFreeHost(address))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        check(cuda.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()


def _skip_native_exit_handlers() -> None:
    """DALI's would call CUDA, which aborts a forked child. Ours runs first, after Python's, and keeps the status."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


@once
def _load_kernel(device: torch.device, source: Path) -> object:
    major, minor = torch.cuda.get_device_capability(device)
    module = check(cuda.cuModuleLoadData(kernel.compile_for(source, 10 * major + minor)))
    return check(cuda.cuModuleGetFunction(module, b"run"))


@once
def card_of(device: torch.device) -> Card | None:
    """The process's one `Card` for a resolved device, or None for the CPU."""
    return Card(device) if device.type == "cuda" else None


def cause_of(failure: Exception) -> str:
    """One of the `CARD_FAILURES` as a short reason."""
    if isinstance(failure, MemoryError) or "out of memory" in str(failure).lower().replace("_", " "):
        return "the card ran out of memory"
    return str(failure).strip().partition("\n")[0]
