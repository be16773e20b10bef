"""A stand-in for the card, so that a machine without one still tests all but the hardware.

It runs the real core against a stand-in for the driver's functions, and the shipped kernel source, built by the host
compiler. libjpeg stands in for the JPEG engine, and hands over raw planes as that does.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from parity.stand_in_driver import StandInDriver
from yolo_dali.device import kernel
from yolo_dali.device.card import Card, card_of
from yolo_dali.errors import NotExact

COMPILER = os.environ.get("CXX", "c++")


@functools.cache
def build_kernel(source):
    with tempfile.TemporaryDirectory() as folder:
        defines = [f'-DKERNEL_SOURCE="{source}"', f"-DJOBS_PER_LAUNCH={kernel.JOBS_PER_LAUNCH}"]
        flags = ["-O2", "-ffp-contract=off", "-shared", "-fPIC", "-ftls-model=initial-exec", *defines]
        library = Path(folder, "kernel.so")
        subprocess.run([COMPILER, *flags, Path(__file__).with_name("host_kernel.cpp"), "-o", library], check=True)
        return ctypes.CDLL(str(library))


class HostLane:
    _handles = itertools.count(1)
    copy = staticmethod(ctypes.memmove)

    def __init__(self):
        self.handle = self.event = next(self._handles)

    def copy_from_dali(self, destination, outputs):
        outputs.copy_to_external(ctypes.c_void_p(destination))

    def clear(self, destination, nbytes):
        ctypes.memset(destination, 0, nbytes)

    def wait(self):
        pass


class SoftwareJpegDecoder:
    def decode(self, orders):
        for file, address, plane_sizes_hw in orders:
            planes = self._planes(file, plane_sizes_hw)
            ctypes.memmove(address, planes.ctypes.data, planes.size)

    def release(self):
        pass

    def _planes(self, data, sizes_hw):
        import jpeglib

        space = jpeglib.JCS_GRAYSCALE if len(sizes_hw) == 1 else jpeglib.JCS_YCbCr
        with tempfile.NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            try:
                # Plain upsampling repeats each stored sample, so the planes can be picked out again.
                with jpeglib.version("6b"):
                    full = jpeglib.read_spatial(file.name, space, flags=["-DO_FANCY_UPSAMPLING"]).spatial
            except (OSError, ValueError) as error:
                raise NotExact(f"the decoder refuses the file: {error}") from None
        steps = [[1 + (a < b) for a, b in zip(size, sizes_hw[0], strict=True)] for size in sizes_hw]
        return np.concatenate([full[::y, ::x, index].ravel() for index, (y, x) in enumerate(steps)])


class EmulatedCard(Card):
    """It replaces just what calls CUDA."""

    name = "an emulated card (the real core and kernels on the CPU, with software decoders)"
    _current = _on_own_stream = _finish_own_stream = release_cache = lend = staticmethod(contextlib.nullcontext)
    lane = HostLane
    jpeg_decoder = SoftwareJpegDecoder

    def __init__(self, render_source=kernel.RENDER):
        self._kernels = {kernel.RENDER: build_kernel(render_source), kernel.SCAN: build_kernel(kernel.SCAN)}
        super().__init__(torch.device("cpu"))

    def _attach(self):
        self.driver = StandInDriver()

    def video_driver(self):
        return self.driver.table

    def empty(self, *shape):
        return torch.from_numpy(np.full(shape, 77, np.uint8))  # Shows up any byte that is never written.

    def pinned(self, nbytes):
        return torch.from_numpy(self.pinned_array(nbytes))

    def pinned_array(self, nbytes):
        return np.full(nbytes, 77, np.uint8)

    def mark_default_stream(self):
        return lambda: True

    def free_bytes(self):
        return 2**32

    def launch(self, jobs, stream=None, repeats=1):
        for grid, argument in list(kernel.launches(jobs)) * repeats:
            self._kernels[jobs[0].source].launch(argument, *grid, kernel.THREADS_PER_BLOCK)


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
