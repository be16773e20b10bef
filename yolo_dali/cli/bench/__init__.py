"""Measure yolo_dali and its peers in one run. Writes JSON and a chart; exits with 1 if our bytes differ."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from yolo_dali import arguments
from yolo_dali.cli.bench import cameras, workloads
from yolo_dali.cli.bench.measure import Bench, Result
from yolo_dali.cli.bench.media import Media
from yolo_dali.cli.doctor import versions
from yolo_dali.cli.table import print_table
from yolo_dali.limits import usable_cores

WORKLOADS = {**workloads.ALL, "cameras": cameras.cameras}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", help="your own files (default: generated workloads)")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="run just these generated workloads")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs after the warm-up")
    parser.add_argument("--scale", type=float, help="shrinks the generated workloads (default: 1, or 0.05 on a CPU)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--out", type=Path, default=Path("yolo-dali-bench"), help="the folder for the results")


def execute(options: argparse.Namespace) -> int:
    bench = Bench(arguments.device(options.device), arguments.whole("--repeats", options.repeats))
    scale = (1.0 if bench.on_gpu else 0.05) if options.scale is None else options.scale
    if not 0 < scale <= 1:
        raise ValueError(f"--scale must be above 0 and at most 1, got {scale}")
    if options.source and options.only:
        raise ValueError("--only picks generated workloads, so it cannot be used with a source")
    machine = {"GPU": torch.cuda.get_device_name(bench.device) if bench.on_gpu else None, "cores": usable_cores()}
    options.out.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for result in _results(options, bench, scale):
        results.append(result)
        print(f"{result.workload}: {result.contender}: {result.frames_per_second:.0f} frames/s", flush=True)
        report = {**machine, "versions": versions(), "scale": scale, "results": list(map(asdict, results))}
        (options.out / "bench.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")

    from yolo_dali.cli.bench.chart import write_chart  # matplotlib is slow to import.

    write_chart(options.out / "bench.png", results, f"{machine['GPU'] or 'No GPU'}, {machine['cores']} cores")
    print()
    print_table([Result.HEADINGS, *(result.cells() for result in results)])
    print(f"\nWrote {options.out / 'bench.json'} and {options.out / 'bench.png'}")
    return int(any(result.differing_bytes for result in results if result.is_ours))


def _results(options: argparse.Namespace, bench: Bench, scale: float) -> Iterator[Result]:
    if options.source:
        yield from workloads.own_files(bench, options.source)
        return
    with tempfile.TemporaryDirectory() as folder:
        media = Media(Path(folder), scale)
        for name in options.only or WORKLOADS:
            yield from WORKLOADS[name](bench, media)
