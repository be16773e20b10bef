"""Which releases of Ultralytics are served, and which are taken on trust."""

from __future__ import annotations

import re

import ultralytics

OLDEST, TESTED = "8.4.175", "8.4.190"  # Every release but the tested one is probed.
OWN_LOADER = "Ultralytics' own loader is used, because %s"


def why_too_old() -> str:
    installed, oldest = ([*map(int, re.findall(r"\d+", each)[:3])] for each in (ultralytics.__version__, OLDEST))
    return f"ours needs Ultralytics {OLDEST} or newer, and this is {ultralytics.__version__}" * (installed < oldest)


def is_tested() -> bool:
    return ultralytics.__version__ == TESTED
