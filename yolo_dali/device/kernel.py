"""Compiles the CUDA sources.

All kernels of a source take its one `Argument`. The parity suite also builds them with the host compiler, so they use
no CUDA intrinsics, and no thread waits for another.
"""

import ctypes
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import nvrtc

from yolo_dali.device import driver
from yolo_dali.device.driver import check
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.forks import once

PACKAGE = Path(__file__).parents[1]
RENDER, CUT_OUT, JPEG = PACKAGE / "render/render.cu", PACKAGE / "render/cut_out.cu", PACKAGE / "decoders/jpeg.cu"
THREADS_PER_BLOCK = 128
REMEDY = "`yolo-dali doctor` names the torch to install"


class Launch(NamedTuple):
    """One call of a kernel, with at least so many threads in each row of each layer."""

    source: Path
    name: str
    argument: bytes
    threads: int
    rows: int = 1
    layers: int = 1

    @property
    def grid(self) -> tuple[int, int, int]:
        return -(-self.threads // THREADS_PER_BLOCK), self.rows, self.layers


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
            f"the GPU (compute capability {capability / 10}) is too old for NVRTC {major}.{minor}, "
            f"which starts at {min(known) / 10}; {REMEDY}"
        )
    native = capability in known
    target = f"sm_{capability}" if native else f"compute_{max(older for older in known if older < capability)}"
    options = [f"-arch={target}".encode(), b"--fmad=false", b"--include-path=" + bytes(source.parent)]
    program = check(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        check(nvrtc.nvrtcCompileProgram(program, len(options), options))
        size_of = nvrtc.nvrtcGetCUBINSize if native else nvrtc.nvrtcGetPTXSize
        module = bytes(check(size_of(program)))
        check((nvrtc.nvrtcGetCUBIN if native else nvrtc.nvrtcGetPTX)(program, module))
        return module
    finally:
        nvrtc.nvrtcDestroyProgram(program)
