"""A stand-in for the card, so that a machine without one still tests all but the hardware.

It runs the shipped kernel source, built by the host compiler. FFmpeg and libjpeg stand in for the
engines, and hand over raw planes as they do.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import av
import numpy as np
import torch

from yolo_dali.device import kernel
from yolo_dali.device.engines import VideoLimits
from yolo_dali.device.recycler import Recycler
from yolo_dali.render.pictures import Damaged, NotExact, Picture

COMPILER = os.environ.get("CXX", "c++")
MIN_SIZE_HW = {"h264": (16, 48), "hevc": (144, 144), "vp8": (16, 48), "vp9": (128, 128)}


@functools.cache
def build_kernel(source):
    with tempfile.TemporaryDirectory() as folder:
        defines = [f'-DKERNEL_SOURCE="{source}"', f"-DJOBS_PER_LAUNCH={kernel.JOBS_PER_LAUNCH}"]
        flags = ["-O2", "-ffp-contract=off", "-shared", "-fPIC", "-ftls-model=initial-exec", *defines]
        library = Path(folder, "kernel.so")
        subprocess.run([COMPILER, *flags, Path(__file__).with_name("host_kernel.cpp"), "-o", library], check=True)
        return ctypes.CDLL(str(library))


class HostLane:
    handle = 0
    copy = staticmethod(ctypes.memmove)

    def clear(self, destination, nbytes):
        ctypes.memset(destination, 0, nbytes)

    def wait(self):
        pass

    def close(self):
        pass


class SoftwareVideoDecoder:
    setup = None

    def __init__(self, recycler):
        self._recycler = recycler

    def begin(self, codec, pixels):
        self.setup, self._pixels, self._fed = (codec, pixels.stored_hw), pixels, []
        self._context = av.CodecContext.create(codec, "r")
        self._context.thread_count = 1
        self._context.options = {"err_detect": "explode"}  # Fail at once, as NVDEC's status does.

    def feed(self, data, number, wanted):
        packet = av.Packet(data)
        packet.pts = len(self._fed)
        self._fed.append((number, wanted))
        return self._decode(packet)

    def finish(self):
        return self._decode(None)

    def end(self):
        self._context = None

    close = end

    def _decode(self, packet):
        try:
            return [self._planes(frame) for frame in self._context.decode(packet)]
        except av.FFmpegError:
            raise Damaged("the decoder found damaged data") from None

    def _planes(self, frame):
        if frame.is_corrupt:
            raise Damaged("the decoder found damaged data")
        if (frame.height, frame.width) != self._pixels.stored_hw or not frame.format.name.endswith("420p"):
            raise NotExact("the picture changes size")
        number, wanted = self._fed[frame.pts]
        luma, chroma = np.split(frame.to_ndarray().ravel(), [frame.height * frame.width])
        nv12 = np.concatenate([luma, chroma.reshape(2, -1).T.ravel()])
        picture = self._recycler.picture(self._pixels)
        picture.planes.numpy()[:] = nv12
        return number, picture if wanted else None


class SoftwareJpegDecoder:
    def decode(self, files):
        return [Picture(pixels, torch.from_numpy(self._planes(data, pixels))) for data, pixels in files]

    def _planes(self, data, pixels):
        import jpeglib

        space = jpeglib.JCS_GRAYSCALE if len(pixels.plane_sizes_hw) == 1 else jpeglib.JCS_YCbCr
        with tempfile.NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            try:
                # Plain upsampling repeats each stored sample, so the planes can be picked out again.
                with jpeglib.version("6b"):
                    full = jpeglib.read_spatial(file.name, space, flags=["-DO_FANCY_UPSAMPLING"]).spatial
            except (OSError, ValueError) as error:
                raise NotExact(f"the decoder refuses the file: {error}") from None
        steps = [[1 + (a < b) for a, b in zip(size, pixels.stored_hw, strict=True)] for size in pixels.plane_sizes_hw]
        return np.concatenate([full[::y, ::x, index].ravel() for index, (y, x) in enumerate(steps)])


class EmulatedCard:
    name = "an emulated card (the shipped kernel on the CPU, with software decoders)"
    device = torch.device("cpu")
    working = contextlib.nullcontext
    lane = HostLane
    jpeg_decoder = SoftwareJpegDecoder

    def __init__(self, render_source=kernel.RENDER):
        self.recycler = Recycler(self.empty)
        self._kernels = {kernel.RENDER: build_kernel(render_source), kernel.SCAN: build_kernel(kernel.SCAN)}

    def empty(self, nbytes):
        return torch.from_numpy(np.full(nbytes, 77, np.uint8))  # Shows up any byte that is never written.

    pinned = empty
    gather = staticmethod(torch.cat)

    def pinned_array(self, nbytes):
        return self.empty(nbytes).numpy()

    def upload(self, host):
        return host.clone()

    def lend(self, buffer):
        pass

    def mark_default_stream(self):
        return lambda: True

    def release_cache(self):
        pass

    def free_bytes(self):
        return 2**32

    def launch(self, jobs, stream=None, repeats=1):
        for blocks, count, argument in list(kernel.launches(jobs)) * repeats:
            self._kernels[jobs[0].source].launch(argument, blocks, count, kernel.THREADS_PER_BLOCK)

    def video_limits(self, codec):
        return VideoLimits(3, MIN_SIZE_HW[codec], (4096, 4096))

    def video_decoder(self, live=False):
        return SoftwareVideoDecoder(self.recycler)


@functools.cache
def best_card():
    """The GPU if there is one, and otherwise the emulator."""
    from yolo_dali.device.card import card_of

    return card_of(torch.device("cuda", 0)) if torch.cuda.is_available() else EmulatedCard()


def install(patch=setattr):
    """Makes loaders use the emulator where there is no GPU. Returns the card that they use."""
    from yolo_dali.loaders import base

    card = best_card()
    if isinstance(card, EmulatedCard):
        patch(base, "card_of", lambda device: card)
    return card
