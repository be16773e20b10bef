"""Which build of torch fits the driver and the card. It must answer where torch sees no GPU."""

from __future__ import annotations

import re
import subprocess
from importlib import util
from typing import NamedTuple

from yolo_dali.device.driver import cuda_version

OLDEST_CARD_OF_CUDA_13 = 7.5
FIRST_BLACKWELL = 10.0  # torch's builds for CUDA 12.6 end before it.


class Driver(NamedTuple):
    cuda: tuple[int, int]
    release: str = "of unknown release"
    capability: float = OLDEST_CARD_OF_CUDA_13  # Of the oldest card.

    def __str__(self) -> str:
        return f"{self.release}, for CUDA up to {self.cuda[0]}.{self.cuda[1]}"


def installed_driver() -> Driver | None:
    cuda = cuda_version()
    if cuda is None:
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    cards = re.findall(r"^([\d.]+), (\d+\.\d+)$", listing, re.MULTILINE)
    return Driver(cuda, cards[0][0], min(float(capability) for _, capability in cards)) if cards else Driver(cuda)


def misfit(torch_cuda: str | None, driver: Driver) -> str:
    """Why a torch that is built for this CUDA cannot work here, or nothing. Only major versions need agree."""
    if torch_cuda is None:
        return "this torch is a CPU build"
    major = int(torch_cuda.partition(".")[0])
    if major > driver.cuda[0]:
        return f"this torch is built for CUDA {torch_cuda}, and the driver is too old for that"
    if major >= 13 and driver.capability < OLDEST_CARD_OF_CUDA_13:
        return f"this torch is built for CUDA {torch_cuda}, and the card is too old for that"
    return ""


def remedy(driver: Driver) -> str:
    if driver.cuda[0] < 12:
        return "update the driver to release 580 or newer"
    if driver.cuda[0] >= 13 and driver.capability >= OLDEST_CARD_OF_CUDA_13:
        build = "cu130"
    else:
        build = "cu128" if driver.capability >= FIRST_BLACKWELL else "cu126"
    packages = "torch torchvision" if util.find_spec("torchvision") else "torch"  # Their builds must match.
    return f"pip install --force-reinstall {packages} --index-url https://download.pytorch.org/whl/{build}"
