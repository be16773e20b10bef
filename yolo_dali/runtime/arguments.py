"""Checks the arguments that the public functions share."""

import math
import numbers
import os
from typing import Any

import torch

MAX_IMG_SIZE = 16384
MAX_PIXELS = 2**30  # OpenCV's limit for an image. The kernel numbers a picture's pixels with an int.


def whole(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    try:
        # A model's stride is often a float tensor, so the value counts, not the type.
        number = int(value) if int(value) == value and not isinstance(value, bool) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = None
    if number is None or not low <= number <= high:
        accepted = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {accepted}, got {value!r}")
    return number


def size_hw(name: str, value: Any) -> tuple[int, int]:
    try:
        sides = [value] * 2 if isinstance(value, numbers.Number) else value
        height, width = (whole(name, side, high=MAX_IMG_SIZE) for side in sides)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a whole number from 1 to {MAX_IMG_SIZE}, or [height, width], got {value!r}"
        ) from None
    return height, width


def size_flag(name: str, sides: list[int]) -> tuple[int, int]:
    """Checks a size from the command line, which gives even one number as a list."""
    return size_hw(name, sides[0] if len(sides) == 1 else sides)


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1e-6 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, got {value!r}")
    return float(value)


def stride_or_interval(vid_stride: Any, interval: Any) -> tuple[int, float | None]:
    stride = whole("vid_stride", vid_stride)
    if interval is not None and stride != 1:
        raise ValueError(f"give interval or vid_stride, not both; got {interval!r} and {vid_stride!r}")
    return stride, None if interval is None else seconds("interval", interval)


def fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value!r}")
    return float(value)


def span(start: Any, end: Any) -> tuple[float, float]:
    for name, value in (("start", start), ("end", end)):
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0
        ):
            raise ValueError(f"{name} must be None or a number of seconds from 0, got {value!r}")
    limits = float(start or 0), math.inf if end is None else float(end)
    if limits[1] < limits[0]:
        raise ValueError(f"end is a time in the video, so it cannot lie before start; got {end!r} and {start!r}")
    return limits


def choice(name: str, value: Any, *accepted: Any) -> Any:
    if value not in accepted:
        raise ValueError(f"{name} must be {' or '.join(map(repr, accepted))}, got {value!r}")
    return value


def leaves_device_open(value: Any) -> bool:
    """Returns whether this `device` means "a GPU if there is one"."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none"))


def device(value: Any, may_start_cuda: bool = True) -> torch.device:
    """Resolves torch's and YOLOv5's spellings to the CPU, or to a numbered GPU that is there.

    Only starting CUDA shows whether that GPU can be used.
    """
    gpus = torch.cuda.device_count() if not may_start_cuda or torch.cuda.is_available() else 0
    if leaves_device_open(value):
        value = "cuda" if gpus else "cpu"
    spelled = _as_torch_spells(value, gpus) if isinstance(value, str) else value
    try:
        is_index = isinstance(spelled, int) and not isinstance(spelled, bool)
        # torch wraps a large index round to a small one.
        resolved = torch.device("cuda", min(int(spelled), gpus)) if is_index else torch.device(spelled)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be None, 'cpu', 'cuda', 'cuda:N', 'N', N or a torch.device, got {value!r}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    if (resolved.index or 0) >= gpus:
        raise ValueError(
            f"device={value!r} asks for a GPU that is not there: torch sees {gpus}. "
            "Pass device=None to use what there is, or run `yolo-dali doctor`"
        )
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", current if resolved.index is None else resolved.index)


def _as_torch_spells(value: str, gpus: int) -> str | int:
    """Translates YOLOv5's --device, which numbers all the machine's GPUs, for torch, which numbers the visible."""
    text = value.strip().lower()
    names = [name.strip().removeprefix("cuda:") for name in text.split(",")]
    if not all(name.isdecimal() for name in names):
        return text
    first = names[0]
    if text == f"cuda:{first}" and int(first) < gpus:
        return text
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return visible.index(first) if first in visible else int(first)
