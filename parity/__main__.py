"""Runs the parity suite, and writes JUnit XML and a Markdown report. Other arguments go to pytest."""

import argparse
import sys
from pathlib import Path

import pytest

parser = argparse.ArgumentParser(prog="python -m parity", description=__doc__, allow_abbrev=False)
parser.add_argument("--out", type=Path, default=Path("parity-report"), help="the folder for the reports")
parser.add_argument("--yolov5", metavar="DIR", help="use this YOLOv5 checkout's own loader as the reference")
parser.add_argument("--no-skips", action="store_true", help="turn every skip into a failure")
options, others = parser.parse_known_args()
out = options.out.resolve()
others += [f"--yolov5={options.yolov5}"] * bool(options.yolov5) + ["--no-skips"] * options.no_skips
sys.exit(pytest.main([str(Path(__file__).parent), f"--junitxml={out / 'junit.xml'}", f"--report={out}", *others]))
