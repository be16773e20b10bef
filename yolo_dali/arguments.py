"""Checks the arguments that the public functions share."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

MAX_IMG_SIZE = 16384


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


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1e-6 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, got {value!r}")
    return float(value)


def choice(name: str, value: Any, *accepted: Any) -> Any:
    if value not in accepted:
        raise ValueError(f"{name} must be {' or '.join(map(repr, accepted))}, got {value!r}")
    return value


def device(value: Any) -> torch.device:
    """Resolves to the CPU or to a numbered GPU that is there."""
    if value is None:
        value = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        is_index = isinstance(value, int) and not isinstance(value, bool)
        resolved = torch.device("cuda", value) if is_index else torch.device(value)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be None, 'cpu', 'cuda', 'cuda:N', N or a torch.device, got {value!r}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (resolved.index or 0) >= count:
        raise ValueError(
            f"device={value!r} asks for a GPU that is not there: torch sees {count}. "
            "Pass device=None to use what there is, or run `yolo-dali doctor`"
        )
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)
