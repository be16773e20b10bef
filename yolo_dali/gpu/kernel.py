"""Compiles the CUDA sources beside this file, and packs jobs into launches.

Each source has one kernel, `run`, whose argument is an array of jobs; a row of the grid serves each.
The parity suite also builds them with the host compiler, so they use no CUDA intrinsics.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from cuda.bindings import nvrtc

from yolo_dali.gpu.driver import check

RENDER, SCAN = (Path(__file__).with_name(name) for name in ("render.cu", "scan.cu"))
JOBS_PER_LAUNCH = 32  # A kernel's argument may take 4 KiB.
THREADS_PER_BLOCK = 128


class Job(Protocol):
    @property
    def source(self) -> Path: ...
    @property
    def threads(self) -> int: ...
    def pack(self) -> bytes: ...


def launches(jobs: Sequence[Job]) -> Iterator[tuple[int, int, bytes]]:
    """Yields the grid's two sizes and the packed argument of each launch that the jobs need."""
    for start in range(0, len(jobs), JOBS_PER_LAUNCH):
        group = jobs[start : start + JOBS_PER_LAUNCH]
        packed = [job.pack() for job in group]
        argument = b"".join(packed).ljust(len(packed[0]) * JOBS_PER_LAUNCH, b"\0")
        yield -(-max(job.threads for job in group) // THREADS_PER_BLOCK), len(group), argument


def compile_for(source: Path, capability: int) -> bytes:
    """Returns a module for a compute capability such as 75.

    A card newer than this NVRTC gets PTX, which its driver compiles.
    """
    known = check(nvrtc.nvrtcGetSupportedArchs())
    native = capability in known
    target = f"sm_{capability}" if native else f"compute_{max(known)}"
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
