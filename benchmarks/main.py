"""Measures yolo_dali and its peers in one run, and writes JSON and a chart. Exits with 1 if our bytes differ."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import cameras, workloads
from benchmarks.detection import jobs
from benchmarks.detection.footage import Footage
from benchmarks.detection.programs import Programs
from benchmarks.measure import Bench, Result
from benchmarks.media import Media
from yolo_dali.cli.doctor import versions
from yolo_dali.cli.main import BAD_INPUT
from yolo_dali.cli.reports import print_table
from yolo_dali.detect.yolov5 import find
from yolo_dali.runtime import arguments
from yolo_dali.runtime.limits import usable_cores

WORKLOADS = {**workloads.ALL, "cameras": cameras.cameras, "mjpeg-cameras": cameras.mjpeg_cameras}


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    try:
        return execute(options)
    except BAD_INPUT as error:
        print(f"python -m benchmarks: {error}", file=sys.stderr)
        return 2


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("source", nargs="?", help="your own files (default: generated workloads)")
    add("--only", nargs="+", choices=[*WORKLOADS, *jobs.JOBS], metavar="NAME", help="run just these: %(choices)s")
    add("--weights", type=Path, help="a YOLOv5 model, which adds the detect-* jobs that race detect.py")
    add("--ultralytics-weights", type=Path, metavar="W", help="beside --weights, adds the ultralytics-* jobs")
    add("--yolov5", type=Path, metavar="DIR", help="your YOLOv5 (default: the current folder, or the package)")
    add("--repeats", type=int, default=3, help="timed runs after the warm-up (default: %(default)s)")
    add("--scale", type=float, help="shrinks the generated workloads (default: 1, or 0.05 to 0.16 on a CPU)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--out", type=Path, default=Path("yolo-dali-bench"), help="the folder for the results (default: %(default)s)")
    return parser


def execute(options: argparse.Namespace) -> int:
    bench = Bench(arguments.device(options.device), arguments.whole("--repeats", options.repeats))
    cpu_scale = min(max(usable_cores(), 5), 16) / 100  # So that a long video has two key frames for each core.
    scale = (1.0 if bench.on_gpu else cpu_scale) if options.scale is None else options.scale
    if not 0 < scale <= 1:
        raise ValueError(f"--scale must be above 0 and at most 1, got {scale}")
    if options.source and options.only:
        raise ValueError("--only picks generated workloads, so it cannot be used with a source")
    names = _names(options, bench)
    machine = {"GPU": torch.cuda.get_device_name(bench.device) if bench.on_gpu else None, "cores": usable_cores()}
    options.out.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for result in _results(options, names, bench, scale):
        results.append(result)
        print(result.line(), flush=True)
        report = {**machine, "versions": versions(), "scale": scale, "results": list(map(asdict, results))}
        (options.out / "bench.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")

    from benchmarks.chart import write_charts  # Not before, or matplotlib would count as the workloads' memory.

    charts = write_charts(options.out, results, f"{machine['GPU'] or 'No GPU'}, {machine['cores']} cores")
    print()
    print_table([Result.HEADINGS, *(result.cells() for result in results)])
    print("\nWrote", *[options.out / "bench.json", *charts])
    return int(any(result.differing_bytes or result.failure for result in results if result.is_ours))


def _names(options: argparse.Namespace, bench: Bench) -> list[str]:
    """Returns the workloads and jobs to run. What they lack is refused here, before any time is spent."""
    named = list(dict.fromkeys(options.only or ()))
    if not options.weights:
        if needy := [name for name in named if name in jobs.JOBS]:
            raise ValueError(f"{needy[0]} runs a model, so it needs --weights, such as yolov5n.pt")
        return named or list(WORKLOADS)
    if options.source:
        raise ValueError("--weights adds jobs on generated footage, so it cannot be used with a source")
    if not options.weights.exists():
        raise ValueError(f"--weights: {options.weights} does not exist")
    if options.ultralytics_weights and not options.ultralytics_weights.exists():
        raise ValueError(f"--ultralytics-weights: {options.ultralytics_weights} does not exist")
    lacking = {name: "a GPU" for name in jobs.JOBS if name.endswith("small-card") and not bench.on_gpu}
    if not options.ultralytics_weights:
        lacking |= {name: "--ultralytics-weights" for name in jobs.JOBS if name.startswith("ultralytics")}
    if needy := [name for name in named if name in lacking]:
        raise ValueError(f"{needy[0]} needs {lacking[needy[0]]}")
    options.yolov5 = find(options.yolov5).resolve()
    return named or [name for name in (*WORKLOADS, *jobs.JOBS) if name not in lacking]


def _results(options: argparse.Namespace, names: list[str], bench: Bench, scale: float) -> Iterator[Result]:
    if options.source:
        yield from workloads.own_files(bench, options.source)
        return
    with tempfile.TemporaryDirectory() as folder:
        media = Media(Path(folder), scale)
        for name in names:
            if name in WORKLOADS:
                yield from WORKLOADS[name](bench, media)
        if detections := [name for name in names if name in jobs.JOBS]:
            weights, logs = options.weights.absolute(), options.out / "logs"
            programs = Programs(options.yolov5, weights, bench.device, media.folder, logs, options.ultralytics_weights)
            footage = Footage(media, options.yolov5 / "data/images")
            yield from jobs.results(jobs.Setup(programs, footage, bench.repeats), detections)
