"""Tells whether a video file is cut off or damaged, from its container's own structure.

Demuxers pass over a broken stretch with no word. Frame counts and durations prove nothing: intact files overstate them.
"""

from __future__ import annotations

import os
from ctypes import c_char_p, c_int64

from yolo_dali.runtime import core

INTACT, CUT_OFF = -1, -2

_find_flaw = core.function("find_flaw", c_int64, c_char_p, c_char_p, waits=True)


def damage_in(path: str, container_name: str, frames: int) -> str | None:
    """The cause, for a file that gave so many frames.

    A file that ends exactly between two parts looks whole, as does one with damage inside a single frame.
    """
    flaw = _find_flaw(os.fsencode(path), container_name.partition(",")[0].encode())
    if flaw == INTACT:
        return None
    if flaw == CUT_OFF:
        return f"cut off or damaged at frame {frames}"
    return f"damaged near byte {flaw:,}; {frames} frames were found, and others may be lost"
