"""One GPU, as the rest of the package sees it, and the owner of all that outlives a loader there.

One rule keeps its memory safe across threads and streams: whoever queues work on a buffer waits
for that work before passing the buffer on or dropping it. Only `lend` lets a buffer out of that rule.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from cuda.bindings import driver as cuda
from nvidia.dali.backend import ReleaseUnusedMemory

from yolo_dali.device import driver, kernel
from yolo_dali.device.driver import CudaStream, check
from yolo_dali.runtime import core, forks
from yolo_dali.runtime.errors import CardFailure, NotExact
from yolo_dali.runtime.forks import once

T = TypeVar("T")

_cards: weakref.WeakSet[Card] = weakref.WeakSet()
MAX_PINNED_BYTES = 2**30
RECENT_REQUESTS = 64


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device, self.origin = device, forks.Origin()
        self._kept: dict[Hashable, Any] = {}
        self._keeping, self._per_thread = threading.RLock(), threading.local()
        self._attach()
        _cards.add(self)
        forks.leak_at_fork(self)

    def keep(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """Returns `make(card, *arguments)`, which runs once. A refusal is kept too, but not a passing failure."""
        key = (make, *arguments)
        if key not in self._kept:
            with self._keeping, self.working():
                try:
                    if key not in self._kept:
                        self._kept[key] = make(self, *arguments)
                except CardFailure:
                    raise
                except NotExact as refusal:
                    self._kept[key] = NotExact(str(refusal))
        if isinstance(kept := self._kept[key], NotExact):
            raise NotExact(str(kept))
        return kept

    def release(self) -> None:
        """Has all that is kept free what no loader is using."""
        with self.working():
            for kept in list(self._kept.values()):
                if hasattr(kept, "release"):
                    kept.release()
        self.release_cache()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Makes the GPU current, and turns torch's failures into `CardFailure`. All use of the GPU goes inside it."""
        try:
            with self._on_own_stream():
                yield
        except CardFailure:
            raise
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)) or str(error).startswith("CUDA error"):
                raise CardFailure.of(error) from None
            raise

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return host.to(self.device, copy=True)

    def thread_stream(self) -> CudaStream:
        """Returns the calling thread's own stream, which is freed when the thread ends."""
        if not hasattr(self._per_thread, "stream"):
            self._per_thread.stream = self.new_stream()
        return self._per_thread.stream

    # The rest calls CUDA.

    def _attach(self) -> None:
        self.name = torch.cuda.get_device_name(self.device)
        self._context = check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(self.device.index))))
        with self._current():
            # torch pools memory per stream. Allocating on one stream gives all threads one pool.
            self._allocating = self.new_stream()
            self._own_stream = torch.cuda.ExternalStream(self._allocating.handle, self.device)
        os.register_at_fork(after_in_child=_survive_inherited_destructors)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        check(cuda.cuCtxPushCurrent(self._context))
        # By default, a thread that waits or allocates ruins the graph that another is capturing.
        mode = check(cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with self._current(), torch.cuda.stream(self._own_stream):
            yield

    def pinned_array(self, nbytes: int) -> np.ndarray:
        """Allocates pinned memory that, unlike torch's, goes back to the system when it is dropped."""
        address = check(cuda.cuMemHostAlloc(nbytes, cuda.CU_MEMHOSTALLOC_PORTABLE))
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        self.when_dropped(memory, cuda.cuMemFreeHost, address)
        return np.asarray(memory)

    def when_dropped(self, owner: object, free: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Frees something of the driver's along with its owner, except in a forked child. The result frees it now."""

        def run() -> None:
            if not self.origin.inherited:
                with self._current():
                    free(*arguments)

        finalizer = weakref.finalize(owner, run)
        finalizer.atexit = False
        return finalizer

    def lend(self, buffer: torch.Tensor) -> None:
        """Keeps a buffer from reuse until the caller's current stream has finished with it."""
        buffer.record_stream(torch.cuda.current_stream(self.device))

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def release_cache(self) -> None:
        with self._current():
            torch.cuda.empty_cache()
            ReleaseUnusedMemory()

    def new_stream(self) -> CudaStream:
        stream = CudaStream()
        self.when_dropped(stream, CudaStream.destroy, stream.handle, stream.event)
        return stream

    def launch(self, launches: Iterable[kernel.Launch], stream: int | None = None) -> None:
        """Queues kernels on a stream, by default torch's current one."""
        if stream is None:
            stream = torch.cuda.current_stream(self.device).cuda_stream
        with self._current():
            for launch in launches:
                function = self.keep(_find_kernel, launch.source, launch.name)
                arguments = (ctypes.c_char_p * 1)(launch.argument)
                shape = (*launch.grid, kernel.THREADS_PER_BLOCK, 1, 1)
                check(cuda.cuLaunchKernel(function, *shape, 0, stream, ctypes.addressof(arguments), 0))

    def video_driver(self) -> driver.Functions:
        return driver.video_functions()


def _survive_inherited_destructors() -> None:
    set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
    core.function("survive_inherited_destructors", None, ctypes.c_void_p)(set_terminate)


def _find_kernel(card: Card, source: Path, name: str) -> object:
    return check(cuda.cuModuleGetFunction(card.keep(_load_module, source), name.encode()))


def _load_module(card: Card, source: Path) -> object:
    major, minor = torch.cuda.get_device_capability(card.device)
    return check(cuda.cuModuleLoadData(kernel.compile_for(source, 10 * major + minor)))


@once
def card_of(device: torch.device) -> Card | None:
    """Returns the process's one `Card` for a resolved device, or None for the CPU."""
    return Card(device) if device.type == "cuda" else None


def release() -> None:
    """Frees the decoders, pipelines and GPU memory that are kept for the next loader. Running loaders go on."""
    for card in list(_cards):
        if not card.origin.inherited:
            card.release()


class PinnedBlocks:
    """Host memory that one card fills at no cost to the CPU. Pinning is slow, so blocks are kept for reuse.

    Get it with `card.keep`.
    """

    def __init__(self, card: Card) -> None:
        self.total_bytes = 0
        self._card = card
        self._idle: dict[int, list[np.ndarray]] = defaultdict(list)
        self._dropped: deque[np.ndarray] = deque()
        self._recent_sizes: deque[int] = deque(maxlen=RECENT_REQUESTS)
        self._lock = threading.Lock()

    def array(self, nbytes: int) -> np.ndarray:
        """Returns a flat array whose block is reused once all its views are gone. At the limit, it is not pinned."""
        block_bytes = 1 << (nbytes - 1).bit_length()
        with self._lock:
            self._reclaim()
            self._recent_sizes.append(block_bytes)
            idle = self._idle[block_bytes]
            if not idle:
                if not self._make_room(block_bytes):
                    return np.empty(nbytes, np.uint8)
                try:
                    idle.append(self._card.pinned_array(block_bytes))
                except CardFailure:
                    return np.empty(nbytes, np.uint8)
                self.total_bytes += block_bytes
            block = idle.pop()
        array = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(array, self._dropped.append, block).atexit = False
        return array

    def release(self) -> None:
        with self._lock:
            self._reclaim()
            self.total_bytes -= sum(size * len(idle) for size, idle in self._idle.items())
            self._idle.clear()

    def _reclaim(self) -> None:
        while self._dropped:
            block = self._dropped.popleft()
            self._idle[block.size].append(block)

    def _make_room(self, nbytes: int) -> bool:
        """Frees blocks of sizes that are no longer asked for. Freeing others would only have them pinned again."""
        for block_bytes, idle in self._idle.items():
            while idle and self.total_bytes + nbytes > MAX_PINNED_BYTES and block_bytes not in self._recent_sizes:
                idle.pop()
                self.total_bytes -= block_bytes
        return self.total_bytes + nbytes <= MAX_PINNED_BYTES
