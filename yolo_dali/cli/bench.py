"""`yolo-dali bench`: what a user gains on this machine and this footage."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from yolo_dali import LoadImages
from yolo_dali.cli import plain_opencv, samples
from yolo_dali.cli.comparison import LoaderSettings, compare
from yolo_dali.cli.reports import print_table
from yolo_dali.runtime import arguments
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.runtime.logs import printable

SIZE_HW, CLIP_FRAMES, PHOTOS_PER_CORE, BATCH = (1080, 1920), 120, 32, 32


def execute(options: argparse.Namespace) -> int:
    arguments.whole("--repeats", options.repeats)
    device = arguments.device(options.device)
    print("Device:", torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU")
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        workloads = {"your files": options.source} if options.source else _generated(Path(folder))
        results = [result for name, source in workloads.items() for result in _race(name, source, options)]
    (options.out / "bench.json").write_text(json.dumps({"results": results}, indent=1) + "\n", encoding="utf-8")
    return 0 if all(result["matches"] for result in results) else 1


def _generated(folder: Path) -> dict[str, list[str]]:
    """Names each file many times, so that a larger machine has more work."""
    clip = samples.write_h264(folder / "clip.mp4", samples.scene(SIZE_HW, CLIP_FRAMES), b="8M")
    photo = samples.write_photo(folder / "photo.jpg", SIZE_HW)
    return {"1080p H.264": [str(clip)] * usable_cores(), "1080p JPEGs": [str(photo)] * PHOTOS_PER_CORE * usable_cores()}


def _race(workload: str, source: str | list[str], options: argparse.Namespace) -> list[dict[str, object]]:
    with LoadImages(source, device="cpu") as listing:
        listed = listing.files
    # The comparison comes first, since it also warms up both sides.
    distinct = list(set(listed))
    tuples = list(compare(distinct, LoaderSettings(device=options.device), options.out))
    batches = list(compare(distinct, LoaderSettings(device=options.device, batch=BATCH, originals=False), options.out))
    if not (readable := {verdict.file for verdict in tuples if verdict.frames}):
        raise ValueError("none of the files can be read, so nothing was timed")
    files = [file for file in listed if file in readable]
    rates = {name: _rate(read, files, options) for name, read in CONTENDERS.items()}
    gains = {name: rate / rates["YOLOv5's loop"] for name, rate in rates.items()}

    print()
    rows = [(name, f"{rate:,.0f}", f"{gains[name]:.2f}") for name, rate in rates.items()]
    print_table([(workload, "frames/s", "times as fast"), *rows])
    decoders = " and ".join(sorted({verdict.decoder for verdict in batches if verdict.frames}))
    wrong = next((verdict.file for verdict in tuples + batches if not verdict.matches), None)
    finding = f"{wrong} differs from OpenCV." if wrong else "Every frame has OpenCV's bytes."
    print(printable(f"Decoded by {decoders}. {finding}"))
    shared = {"workload": workload, "decoder": decoders, "matches": not wrong}
    return [
        {**shared, "contender": name, "frames_per_second": rates[name], "times_yolov5": gains[name]} for name in rates
    ]


def _rate(read: Callable[[list[str], str | None], int], files: list[str], options: argparse.Namespace) -> float:
    rates = []
    for _ in range(options.repeats):
        start = time.perf_counter()
        frames = read(files, options.device)
        rates.append(frames / (time.perf_counter() - start))
    return statistics.median(rates)


def _yolov5_loop(files: list[str], device: str | None) -> int:
    return sum(1 for file in files for _ in map(plain_opencv.model_input, plain_opencv.frames(file)))


def _tuples(files: list[str], device: str | None) -> int:
    with LoadImages(files, device=device) as loader:
        return sum(1 for _ in loader)


def _batches(files: list[str], device: str | None) -> int:
    with LoadImages(files, device=device) as loader:
        return sum(map(len, loader.batches(BATCH)))


# Each reads all the files, and returns the number of frames.
CONTENDERS = {"YOLOv5's loop": _yolov5_loop, "yolo_dali NumPy tuples": _tuples, f"yolo_dali batches({BATCH})": _batches}
