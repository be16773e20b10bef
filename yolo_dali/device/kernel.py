"""Compiles the CUDA sources, and packs jobs into launches.

Each source has one kernel, `run`, whose argument is an array of jobs; a row of the grid serves each.
The parity suite also builds them with the host compiler, so they use no CUDA intrinsics.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from cuda.bindings import nvrtc

from yolo_dali.device import driver
from yolo_dali.device.driver import check
from yolo_dali.errors import NotExact
from yolo_dali.once import once

RENDER, SCAN = (Path(__file__).parents[1] / name for name in ("render/render.cu", "image/scan.cu"))
JOBS_PER_LAUNCH = 32  # A kernel's argument may take 4 KiB.
THREADS_PER_BLOCK = 128
REMEDY = "`yolo-dali doctor` names the torch to install"


class Job(Protocol):
    @property
    def source(self) -> Path: ...
    @property
    def threads(self) -> int: ...
    @property
    def layers(self) -> int: ...
    def pack(self) -> bytes: ...


def launches(jobs: Sequence[Job]) -> Iterator[tuple[tuple[int, int, int], bytes]]:
    """Yields the grid and the packed argument of each launch that the jobs need."""
    for start in range(0, len(jobs), JOBS_PER_LAUNCH):
        group = jobs[start : start + JOBS_PER_LAUNCH]
        packed = [job.pack() for job in group]
        argument = b"".join(packed).ljust(len(packed[0]) * JOBS_PER_LAUNCH, b"\0")
        blocks = -(-max(job.threads for job in group) // THREADS_PER_BLOCK)
        yield (blocks, len(group), max(job.layers for job in group)), argument


@once
def nvrtc_version() -> tuple[int, int]:
    """Loads the NVRTC of torch's CUDA, since a driver that runs torch can load its output.

    The bindings take one that is already loaded, and otherwise the newest, which an earlier torch may have left behind.
    """
    major = str(torch.version.cuda).partition(".")[0]
    if found := [path for folder in sys.path for path in Path(folder, "nvidia").glob(f"*/lib/libnvrtc.so.{major}")]:
        # NVRTC 13.0 cannot find the builtins that lie beside it.
        for library in (*found[0].parent.glob(f"libnvrtc-builtins.so.{major}.*"), found[0]):
            ctypes.CDLL(str(library))
    try:
        status, *version = nvrtc.nvrtcVersion()
    except RuntimeError as error:  # The library is missing.
        raise NotExact(f"NVRTC cannot be loaded; {REMEDY}") from error
    return check((status, tuple(version)))


def compile_for(source: Path, capability: int) -> bytes:
    """Returns a module for a compute capability such as 75.

    A card that this NVRTC does not know gets PTX for an older one, which its driver compiles.
    """
    (major, minor), driver_cuda = nvrtc_version(), driver.cuda_version()
    if driver_cuda and driver_cuda[0] < major:
        raise NotExact(f"a driver for CUDA {driver_cuda[0]} cannot load what NVRTC {major}.{minor} compiles; {REMEDY}")
    known = check(nvrtc.nvrtcGetSupportedArchs())
    if capability < min(known):
        raise NotExact(
            f"the card (compute capability {capability / 10}) is too old for NVRTC {major}.{minor}, "
            f"which starts at {min(known) / 10}; {REMEDY}"
        )
    native = capability in known
    target = f"sm_{capability}" if native else f"compute_{max(older for older in known if older < capability)}"
    options = [f"-arch={target}", "--fmad=false", f"-DJOBS_PER_LAUNCH={JOBS_PER_LAUNCH}"]
    program = check(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        check(nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options]))
        size_of = nvrtc.nvrtcGetCUBINSize if native else nvrtc.nvrtcGetPTXSize
        module = bytes(check(size_of(program)))
        check((nvrtc.nvrtcGetCUBIN if native else nvrtc.nvrtcGetPTX)(program, module))
        return module
    finally:
        nvrtc.nvrtcDestroyProgram(program)
