"""Finds the build of torch that fits the driver and the GPU, even where the installed build sees no GPU."""

import ctypes
import re
import subprocess
from importlib import util
from typing import NamedTuple

from yolo_dali.device.driver import CUDA_LIBRARY, cuda_version

OLDEST_CARD_OF_CUDA_13 = 7.5
FIRST_BLACKWELL, FIRST_CUDA_FOR_BLACKWELL = 10.0, (12, 8)
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # These are values of CUdevice_attribute.


class Driver(NamedTuple):
    cuda: tuple[int, int]
    release: str
    capabilities: list[float]  # One for each GPU that the build must serve.

    @property
    def has_old_card(self) -> bool:
        return any(capability < OLDEST_CARD_OF_CUDA_13 for capability in self.capabilities)

    @property
    def has_blackwell(self) -> bool:
        return any(capability >= FIRST_BLACKWELL for capability in self.capabilities)

    def __str__(self) -> str:
        return f"{self.release}, for CUDA up to {self.cuda[0]}.{self.cuda[1]}"


def installed_driver(card_index: int | None = None) -> Driver | None:
    """Describes the driver and the visible GPU that has this index, or all visible GPUs if there is no index."""
    cuda = cuda_version()
    if cuda is None:
        return None
    capabilities = visible_capabilities()
    driver = Driver(cuda, _release(), capabilities if card_index is None else capabilities[card_index:][:1])
    # No build serves both, so the default GPU decides.
    return driver._replace(capabilities=capabilities[:1]) if driver.has_old_card and driver.has_blackwell else driver


def visible_capabilities() -> list[float]:
    """Asks the driver, since nvidia-smi ignores CUDA_VISIBLE_DEVICES, and numbers the GPUs in another order."""
    cuda, count, capabilities = ctypes.CDLL(CUDA_LIBRARY), ctypes.c_int(), []
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
        capabilities.append(major.value + minor.value / 10)
    return capabilities


def _release() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    return release[0] if (release := re.match(r"\d+\.[\d.]+", listing)) else "of unknown release"


def misfit(torch_cuda: str | None, driver: Driver) -> str:
    """Says why a torch built for this CUDA cannot work here, or returns "". Only major versions need agree."""
    if torch_cuda is None:
        return "this torch is a CPU build"
    major, minor = map(int, torch_cuda.split(".")[:2])
    if major > driver.cuda[0]:
        return f"this torch is built for CUDA {torch_cuda}, and the driver is too old for that"
    if major >= 13 and driver.has_old_card:
        return f"this torch is built for CUDA {torch_cuda}, and the GPU is too old for that"
    if (major, minor) < FIRST_CUDA_FOR_BLACKWELL and driver.has_blackwell:
        return f"this torch is built for CUDA {torch_cuda}, and has no kernels for a GPU as new as this"
    return ""


def remedy(driver: Driver) -> str:
    if driver.cuda[0] < 12:
        return "update the driver to release 580 or newer"
    if driver.cuda[0] >= 13 and not driver.has_old_card:
        build = "cu130"
    else:
        build = "cu128" if driver.has_blackwell else "cu126"
    packages = "torch torchvision" if util.find_spec("torchvision") else "torch"  # Their builds must match.
    return f"pip install --force-reinstall {packages} --index-url https://download.pytorch.org/whl/{build}"
