"""A stand-in for the card, so that a machine without one still tests all but the hardware.

It runs the real core against a stand-in for the driver's functions, and the shipped kernel source, built by the host
compiler.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch

from harness.cache import made_once
from harness.stand_in_driver import StandInDriver
from yolo_dali.device import kernel
from yolo_dali.device.card import Card, card_of
from yolo_dali.runtime.forks import once

COMPILER = os.environ.get("CXX", "c++")

_streams = weakref.WeakValueDictionary()


@once
def build_kernels(source):
    with tempfile.TemporaryDirectory() as folder:
        # A card's threads share their argument. The host would copy its 4 KiB for every pixel.
        copy = Path(folder, source.name)
        copy.write_text(source.read_text().replace("(const Argument ", "(const Argument& "))
        flags = ["-O2", "-ffp-contract=off", "-shared", "-fPIC", "-ftls-model=initial-exec", "-fno-strict-aliasing"]
        flags += [f'-DKERNEL_SOURCE="{copy}"', "-I", source.parent]
        flags += os.environ.get("CXXFLAGS", "").split()
        library = Path(folder, "kernel.so")
        command = [COMPILER, *flags, Path(__file__).with_name("host_kernel.cpp"), "-o", library]
        recipe = copy.read_text(), repr(command).replace(folder, "")
        made_once(library, recipe, lambda: subprocess.run(command, check=True))
        return ctypes.CDLL(str(library))


class HostStream:
    """Nothing that is queued on it happens until it is waited for, so a missing wait shows as unwritten bytes."""

    _handles = itertools.count(1)

    def __init__(self):
        self.handle = self.event = next(self._handles)
        _streams[self.handle], self.queued = self, []

    def copy(self, destination, source, nbytes):
        self.queued.append(lambda: ctypes.memmove(destination, source, nbytes))

    def copy_from_dali(self, destination, outputs):
        self.queued.append(lambda: outputs.copy_to_external(ctypes.c_void_p(destination)))

    def clear(self, destination, nbytes):
        self.queued.append(lambda: ctypes.memset(destination, 0, nbytes))

    def wait(self):
        while self.queued:
            self.queued.pop(0)()


class EmulatedCard(Card):
    """It replaces just what calls CUDA."""

    name = "an emulated card (the real core and kernels on the CPU, with software decoders)"
    _current = _on_own_stream = release_cache = lend = staticmethod(contextlib.nullcontext)
    new_stream = HostStream

    def __init__(self, render_source=kernel.RENDER):
        self._sources = {kernel.RENDER: render_source}
        super().__init__(torch.device("cpu"))

    def _attach(self):
        self.driver = StandInDriver()

    def video_driver(self):
        return self.driver.table

    def empty(self, *shape):
        return torch.from_numpy(np.full(shape, 77, np.uint8))  # Shows up any byte that is never written.

    def pinned_array(self, nbytes):
        return np.full(nbytes, 77, np.uint8)

    def free_bytes(self):
        return 2**32

    def launch(self, launches, stream=None):
        for launch in launches:
            library = build_kernels(self._sources.get(launch.source, launch.source))
            arguments = getattr(library, launch.name), launch.argument, *launch.grid, kernel.THREADS_PER_BLOCK
            if queue := _streams.get(stream):
                queue.queued.append(functools.partial(library.launch, *arguments))
            else:
                library.launch(*arguments)


@functools.cache
def best_card():
    """The GPU if there is one, and otherwise the emulator."""
    return card_of(torch.device("cuda", 0)) if torch.cuda.is_available() else EmulatedCard()


def install(patch=setattr):
    """Makes loaders use the emulator where there is no GPU. Returns the card that they use."""
    from yolo_dali.loaders import base

    card = best_card()
    if isinstance(card, EmulatedCard):
        patch(base, "card_of", lambda device: card)
    return card
