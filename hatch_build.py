"""Builds the compiled core with Zig's C compiler, which pip fetches. Run as a script, it rebuilds it in place."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).parent / "yolo_dali"
OLDEST_GLIBC = "2.28"
FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-fvisibility=hidden", "-s"]


def build() -> None:
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{platform.machine()}-linux-gnu.{OLDEST_GLIBC}"]
    sources = sorted(PACKAGE.rglob("*.c"))
    subprocess.run([*compiler, *FLAGS, "-I", PACKAGE, *sources, "-o", PACKAGE / "runtime/libcore.so"], check=True)


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build()
        tag = f"py3-none-manylinux_{OLDEST_GLIBC.replace('.', '_')}_{platform.machine()}"
        build_data.update(pure_python=False, tag=tag)


if __name__ == "__main__":
    build()
