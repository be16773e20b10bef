"""Error handling for the CUDA driver and NVRTC bindings."""

from __future__ import annotations

from typing import Any


def check(result: tuple[Any, ...]) -> Any:
    """Unpacks the (status, value) pair that every binding returns."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if values else None
