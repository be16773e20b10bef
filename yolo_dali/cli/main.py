"""Parses the command line, and turns bad input into one line and exit status 2."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from yolo_dali import __version__
from yolo_dali.runtime.printable import printable

COMMANDS = {
    "detect": "write detect.py's results, many times as fast",
    "demo": "make some clips, load them, and compare them with OpenCV",
    "check": "compare your own files with OpenCV",
    "run": "run a YOLOv5 script with our loaders",
    "doctor": "show what this machine can do",
    "bench": "measure yolo_dali and its peers",
}
BAD_INPUT = (AssertionError, OSError, ValueError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="yolo-dali", description="YOLOv5's loaders on the GPU, with the same bytes as OpenCV.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name, help=summary) for name, summary in COMMANDS.items()}
    if (chosen := next(iter(sys.argv[1:] if argv is None else argv), "")) in COMMANDS:
        module = import_module(f"yolo_dali.cli.{chosen}")  # Importing all would slow each one's start.
        parsers[chosen].description = module.__doc__
        module.add_arguments(parsers[chosen])
    options = parser.parse_args(argv)
    try:
        outcome = module.execute(options)
    except BAD_INPUT as error:
        print(f"yolo-dali {options.command}: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    # `run` returns the user's script, whose errors keep their tracebacks.
    return int(outcome() if callable(outcome) else outcome)
