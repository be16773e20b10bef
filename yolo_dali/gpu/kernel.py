"""Compiles kernel.cu and packs its arguments."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc

from yolo_dali.geometry import PAD_GREY, Geometry
from yolo_dali.gpu.driver import check
from yolo_dali.picture import PixelFormat

SOURCE = Path(__file__).with_name("kernel.cu")
JOBS_PER_LAUNCH = 32  # Jobs travel as the kernel's argument, which may take 4 KiB.
THREADS_PER_BLOCK = 256
JOB = struct.Struct("2P 2d 16i 4B 4x")


class Job(NamedTuple):
    """One picture to draw, as HWC in the source's channel order or as CHW in the reverse order."""

    source_address: int
    output_address: int
    format: PixelFormat
    geometry: Geometry
    planar_rgb: bool = False
    fill: tuple[int, ...] = (PAD_GREY,) * 3

    def pack(self) -> bytes:
        pixels, place = self.format, self.geometry
        # OpenCV takes the reciprocal of the scale, which is not always source / resized.
        step_y = 1.0 / (place.resized_hw[0] / place.source_hw[0])
        step_x = 1.0 / (place.resized_hw[1] / place.source_hw[1])
        return JOB.pack(
            self.source_address, self.output_address, step_y, step_x,
            pixels.layout, pixels.orientation, *pixels.stored_hw,
            *place.resized_hw, *place.output_hw, place.top, place.left,
            *pixels.gains, *self.fill, self.planar_rgb,
        )  # fmt: skip


def launches(jobs: Sequence[Job]) -> Iterator[tuple[int, int, bytes]]:
    """Yields the grid's two sizes and the packed argument of each launch that the jobs need."""
    for start in range(0, len(jobs), JOBS_PER_LAUNCH):
        group = jobs[start : start + JOBS_PER_LAUNCH]
        area = max(job.geometry.output_hw[0] * job.geometry.output_hw[1] for job in group)
        argument = b"".join(job.pack() for job in group).ljust(JOB.size * JOBS_PER_LAUNCH, b"\0")
        yield -(-area // THREADS_PER_BLOCK), len(group), argument


def compile_for(capability: int) -> bytes:
    """Returns a module for a compute capability such as 75.

    A card newer than this NVRTC gets PTX, which its driver compiles.
    """
    known = check(nvrtc.nvrtcGetSupportedArchs())
    native = capability in known
    target = f"sm_{capability}" if native else f"compute_{max(known, key=lambda a: (a <= capability) * a)}"
    options = [f"-arch={target}", "--fmad=false", f"-DJOBS_PER_LAUNCH={JOBS_PER_LAUNCH}"]
    program = check(nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], []))
    try:
        check(nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options]))
        size_of = nvrtc.nvrtcGetCUBINSize if native else nvrtc.nvrtcGetPTXSize
        module = bytes(check(size_of(program)))
        check((nvrtc.nvrtcGetCUBIN if native else nvrtc.nvrtcGetPTX)(program, module))
        return module
    finally:
        nvrtc.nvrtcDestroyProgram(program)
