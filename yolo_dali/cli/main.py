"""Parses the command line, and turns bad input into one line and exit status 2."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from yolo_dali import __version__
from yolo_dali.printable import printable

COMMANDS = ("detect", "demo", "check", "run", "doctor", "bench")
BAD_INPUT = (AssertionError, OSError, ValueError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="yolo-dali", description="YOLOv5's loaders on the GPU, with the same bytes as OpenCV.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {name: import_module(f"yolo_dali.cli.{name}") for name in COMMANDS}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(argv)
    try:
        outcome = modules[options.command].execute(options)
    except BAD_INPUT as error:
        print(f"yolo-dali {options.command}: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    # `run` returns the user's script, whose errors keep their tracebacks.
    return int(outcome() if callable(outcome) else outcome)
