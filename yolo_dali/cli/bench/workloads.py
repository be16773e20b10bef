"""What is measured on files, and against whom."""

from __future__ import annotations

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from yolo_dali import IMG_FORMATS, LoadImages
from yolo_dali.cli import plain_opencv, samples
from yolo_dali.cli.bench import contenders
from yolo_dali.cli.bench.measure import OURS, YOLOV5, Bench, Result, Run
from yolo_dali.cli.bench.media import FULL_HD, ULTRA_HD, Media
from yolo_dali.cli.bench.verify import count_differences
from yolo_dali.cli.difference import differing_bytes
from yolo_dali.device.card import card_of
from yolo_dali.render.pictures import Pixels
from yolo_dali.sources import suffix_of

LONG_FRAMES = 18_000
MEMORY_FRAMES = 3600
BATCHES, TUPLES = f"{OURS} batches(32)", f"{OURS} NumPy tuples"
COLD_START = """
import sys, time
start = time.perf_counter()
import yolo_dali
imported = time.perf_counter()
sum(1 for _ in yolo_dali.LoadImages(sys.argv[1], device=sys.argv[2]))
print(imported - start, time.perf_counter() - imported)
"""


def own_files(bench: Bench, source: str) -> Iterator[Result]:
    with LoadImages(source, device=bench.device) as loader:
        files = loader.files
        next(loader, None)
        on_nvdec = any(decoder.name == "nvdec" for decoder in loader.decoders.values())
    return _race(bench, "your files", files, with_video_peers=on_nvdec)


def full_hd(bench: Bench, media: Media) -> Iterator[Result]:
    return _race(bench, "1080p H.264", [media.long_video(FULL_HD, LONG_FRAMES)], with_video_peers=bench.on_gpu)


def ultra_hd(bench: Bench, media: Media) -> Iterator[Result]:
    return _race(bench, "4K H.264", [media.long_video(ULTRA_HD, 3600)], with_video_peers=False)


def short_clips(bench: Bench, media: Media) -> Iterator[Result]:
    return _race(bench, "two-second 720p clips", media.short_clips(200), with_video_peers=False)


def photos(bench: Bench, media: Media) -> Iterator[Result]:
    return _race(bench, "1080p JPEGs", media.photos(2000), with_video_peers=False)


def sampling(bench: Bench, media: Media) -> Iterator[Result]:
    """Counts the source's frames, not the wanted ones, so that the rates compare per source second."""
    files = [media.long_video(FULL_HD, LONG_FRAMES)]
    steps = {None: 1, 0.5: samples.FPS // 2, 10: 10 * samples.FPS}

    def source_frames(interval: float | None) -> contenders.Counts:
        for count in contenders.our_batches(files, bench.device, interval=interval):
            yield count * steps[interval] if count > 0 else count

    twice_a_second = np.stack([plain_opencv.model_input(image) for image in plain_opencv.frames(files[0], steps[0.5])])
    for interval, step in steps.items():
        result = bench.measure("1080p source frames", f"{OURS} interval={interval}", partial(source_frames, interval))
        if interval:
            with LoadImages(files, device=bench.device, interval=interval) as loader:
                actual = torch.cat([batch.images.cpu() for batch in loader.batches(contenders.BATCH)]).numpy()
            expected = twice_a_second[:: step // steps[0.5]]
            result.differing_bytes, result.compared_bytes = differing_bytes(actual, expected), expected.size
        yield result


def single_files(bench: Bench, media: Media) -> Iterator[Result]:
    """From making the loader to having closed it."""

    def closed(file: str) -> contenders.Counts:
        yield from (count for count in contenders.our_tuples([file], bench.device) if count > 0)

    quick = Bench(bench.device, 5 * bench.repeats)
    for workload, file in (("one photo", media.photos(1)[0]), ("one 2 s clip", media.short_clips(1)[0])):
        peer = quick.measure(workload, YOLOV5, partial(contenders.yolov5_loop, [file]))
        ours = quick.measure(workload, TUPLES, partial(closed, file))
        command = [sys.executable, "-c", COLD_START, file, str(bench.device)]
        seconds = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.split()
        ours.notes = dict(zip(("import s", "cold start s"), map(float, seconds), strict=True))
        ours.differing_bytes, ours.compared_bytes = count_differences([file], bench.device)[1]
        yield from (_against(peer, peer), _against(peer, ours))


def memory(bench: Bench, media: Media) -> Iterator[Result]:
    """A slow consumer lets the look-ahead fill up, which is when memory peaks."""

    def paused(file: str) -> contenders.Counts:
        for index, count in enumerate(contenders.our_batches([file], bench.device)):
            if index == media.scaled(MEMORY_FRAMES // 3 // contenders.BATCH):
                time.sleep(1.5)
            yield count

    files = {frames: media.long_video(FULL_HD, frames) for frames in (MEMORY_FRAMES, 10 * MEMORY_FRAMES)}
    for frames, file in files.items():
        contender = f"{OURS}, {media.scaled(frames)} frames"
        yield Bench(bench.device, 1).measure("peak memory", contender, partial(paused, file))


def operator(bench: Bench, media: Media) -> Iterator[Result]:
    images = list(samples.scene(FULL_HD, 16))

    def on_host() -> contenders.Counts:
        yield from (len([plain_opencv.model_input(image)]) for image in itertools.cycle(images))

    def in_dali() -> contenders.Counts:
        yield from map(len, contenders.operator_frames(images, bench.device))

    peer = bench.measure("1080p letterbox alone", YOLOV5, on_host, sampled=True)
    ours = bench.measure("1080p letterbox alone", f"{OURS}.fn.letterbox", in_dali, sampled=True)
    _compare(ours, next(contenders.operator_frames(images, bench.device)).flip(1), images)
    yield from (_against(peer, peer), _against(peer, ours))


def _race(bench: Bench, workload: str, files: Sequence[str], with_video_peers: bool) -> Iterator[Result]:
    def measure(contender: str, run: Run, sampled: bool) -> Result:
        return _against(peer, bench.measure(workload, contender, run, sampled))

    # Without a GPU all run at a like pace, so all are timed alike.
    peer = bench.measure(workload, YOLOV5, partial(contenders.yolov5_loop, files), bench.on_gpu)
    yield _against(peer, peer)
    yield measure("OpenCV on a thread pool", partial(contenders.opencv_pool, files), bench.on_gpu)
    if with_video_peers and (card := card_of(bench.device)):
        video = next(file for file in files if suffix_of(file) not in IMG_FORMATS)
        yield measure("NVDEC ceiling", partial(contenders.nvdec_ceiling, video, card), True)
        stock = measure("stock DALI", partial(contenders.stock_dali, video, bench.device), True)
        _compare(stock, next(contenders.stock_dali_frames(video, bench.device)), plain_opencv.frames(video))
        yield stock
    ours = [
        measure(BATCHES, partial(contenders.our_batches, files, bench.device), False),
        measure(TUPLES, partial(contenders.our_tuples, files, bench.device), False),
    ]
    for result, counts in zip(ours, count_differences(files, bench.device), strict=True):
        result.differing_bytes, result.compared_bytes = counts
        yield result


def _against(peer: Result, result: Result) -> Result:
    result.times_yolov5 = result.frames_per_second / peer.frames_per_second
    return result


def _compare(result: Result, actual: torch.Tensor, originals: Iterable[Pixels]) -> None:
    expected = np.stack([plain_opencv.model_input(image) for image in itertools.islice(originals, len(actual))])
    result.differing_bytes = differing_bytes(actual.cpu().numpy()[: len(expected)], expected)
    result.compared_bytes = expected.size


ALL: dict[str, Callable[[Bench, Media], Iterator[Result]]] = {
    "memory": memory,  # First, while the process is still small.
    "1080p": full_hd,
    "4k": ultra_hd,
    "clips": short_clips,
    "jpeg": photos,
    "interval": sampling,
    "single": single_files,
    "operator": operator,
}
