"""The compiled core: the package's C sources, as one library that needs no Python headers."""

import ctypes
from pathlib import Path
from typing import Any

LIBRARY = Path(__file__).with_name("libcore.so")

if not LIBRARY.exists():
    raise ImportError(f"{LIBRARY} has not been built; in a clone, run `pip install -e .`")


def function(name: str, returns: Any, *takes: Any, waits: bool = False) -> Any:
    """Declares a C function. Only one that `waits` releases the interpreter lock: the rest are too short to gain."""
    declared = getattr((ctypes.CDLL if waits else ctypes.PyDLL)(str(LIBRARY)), name)
    declared.restype, declared.argtypes = returns, takes
    return declared
