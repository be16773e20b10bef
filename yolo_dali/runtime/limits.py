"""The cores and the memory that this process may use, which in a container are not the machine's."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of control groups, in version 2 and in version 1.
QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_cores() -> int:
    return int(min(len(os.sched_getaffinity(0)), _quota_cores()))


def available_bytes() -> int:
    """Returns the memory that the machine and the container leave free. Idle cached files count as free."""
    room = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit, usage, cached in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # A limit of "max" is none.
                free = int((group / limit).read_text()) - int((group / usage).read_text())
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                room.append(max(free + int(statistics.get(cached, 0)), 0))
    return min(room)


@functools.cache
def _quota_cores() -> float:
    cores = math.inf
    for group in _groups("cpu"):
        for names in QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                cores = min(cores, math.ceil(quota / period) if quota > 0 else math.inf)
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """Yields our control group and those above it, whose limits hold too. A container may see its own as the root."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (GROUPS / controllers / each for each in (own, *own.parents))
