"""Parses the command line, and turns bad input into one line and exit status 2."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from yolo_dali import __version__
from yolo_dali.cli.flags import COMMANDS
from yolo_dali.runtime.errors import Unreadable
from yolo_dali.runtime.logs import printable

BAD_INPUT = (Unreadable, OSError, ValueError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.nargs == 0 or action.default in (None, ""):
            return action.help
        default = " ".join(map(str, action.default)) if isinstance(action.default, list) else action.default
        return f"{action.help} (default: {default})"


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="yolo-dali",
        description="YOLOv5's loaders on the GPU, with the same bytes as OpenCV.",
        epilog="example:\n  yolo-dali demo\n\nEach command has its own --help. Bad input exits with 2.",
        formatter_class=_Help,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, details, example, add_arguments) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=_Help)
        command.description = f"{summary[0].upper()}{summary[1:]}.\n{details}"
        command.epilog = f"example:\n  yolo-dali {name} {example}"
        add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    command = import_module(f"yolo_dali.cli.{options.command}")  # It imports torch and DALI, which take seconds.
    try:
        outcome = command.execute(options)
    except BAD_INPUT as error:
        print(f"yolo-dali {options.command}: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    # `run` returns the user's script, whose errors keep their tracebacks.
    return int(outcome() if callable(outcome) else outcome)
