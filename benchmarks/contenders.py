"""Our ways of loading files, OpenCV's, and the bare NVDEC units."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from torch.utils.dlpack import from_dlpack

import yolo_dali
from benchmarks.measure import FINISHED
from yolo_dali.cli import plain_opencv
from yolo_dali.decoders.fallback import FIRST_CHOICE, start
from yolo_dali.decoders.nvdec import DecoderCache, video_limits
from yolo_dali.device.card import Card
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.forks import Origin
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.sources.finding import kind_of
from yolo_dali.video.capture import open_container

BATCH = 32
CEILING_PACKETS, CEILING_DELAY, CEILING_RUN_BYTES = 600, 4, 2**22
BUSY_SECONDS_PER_FRAME = 0.0002

Counts = Generator[int, None, None]


def our_batches(
    files: Sequence[str],
    device: torch.device,
    originals: bool = True,
    crops: Any = None,
    in_order: bool = True,
    decoders: set[str] | None = None,
    **settings: Any,
) -> Counts:
    """Adds the names of the decoders that ran to `decoders`."""
    with yolo_dali.LoadImages(files, device=device, **settings) as loader:
        try:
            yield from map(len, loader.batches(BATCH, originals=originals, crops=crops, in_order=in_order))
            yield FINISHED
        finally:
            if decoders is not None:
                decoders.update(decoder.name for decoder in loader.decoders.values())


def busy_consumer(files: Sequence[str], device: torch.device) -> Counts:
    """It holds the interpreter lock, as a caller's own Python does."""
    for count in our_batches(files, device):
        until = time.perf_counter() + BUSY_SECONDS_PER_FRAME * count
        while time.perf_counter() < until:
            pass
        yield count


def our_tuples(files: Sequence[str], device: torch.device) -> Counts:
    with yolo_dali.LoadImages(files, device=device) as loader:
        for _ in loader:
            yield 1
        yield FINISHED


def yolov5_loop(files: Sequence[str], auto: bool = True) -> Counts:
    for file in files:
        for image in plain_opencv.frames(file):
            plain_opencv.model_input(image, auto=auto)
            yield 1


def pool_threads(files: Sequence[str]) -> int:
    """FFmpeg has threads of its own, so videos get half the cores."""
    return usable_cores() if kind_of(files[0]) == "image" else max(usable_cores() // 2, 2)


def opencv_pool(files: Sequence[str], auto: bool) -> Counts:
    """With fewer files than threads, each thread reads them all, as it could if there were more."""

    def work(share: Sequence[str], report: Callable[[int], bool]) -> None:
        all(map(report, yolov5_loop(share, auto)))

    threads = pool_threads(files)
    shares = [files[index::threads] if len(files) >= threads else files for index in range(threads)]
    return on_threads(work, shares)


def nvdec_ceiling(file: str, card: Card) -> Counts:
    """All the decoders that the card can use, on the file's first packets, over and over. No frame is copied out."""
    with open_container(file) as container:
        stream = container.streams.video[0]
        chosen = start(FIRST_CHOICE, Placement(card.device, card, "", Origin()), stream, container.demux(stream))
        packets = [chosen.first, *itertools.islice(chosen.rest, CEILING_PACKETS - 1)]
    video_format = packets[0].format
    decoders, step = (
        video_limits(card, video_format.codec).decoders,
        CEILING_RUN_BYTES // video_format.pixels.nbytes or 1,
    )
    runs = [packets[at : at + step] for at in range(0, len(packets), step)]
    started = threading.Barrier(decoders, timeout=60)

    def work(_: object, report: Callable[[int], bool]) -> None:
        with card.working(), card.keep(DecoderCache).borrow(packets[0], CEILING_DELAY) as decoder:
            started.wait()
            for run in itertools.cycle(runs):
                if run is runs[0]:
                    decoder.begin(video_format, CEILING_DELAY)
                decoder.feed(run)
                if not report(len(run)):
                    return

    return on_threads(work, range(decoders))


def graph_outputs(graph: Callable[[Any], Any], images: Sequence[np.ndarray], device: torch.device) -> Iterator[Any]:
    """Runs a DALI graph without end on one batch of HWC images that is already on the device."""
    on_gpu = device.type == "cuda"
    batch = torch.from_numpy(np.stack(images)).to(device) if on_gpu else np.stack(images)
    pipeline = Pipeline(batch_size=len(images), num_threads=4, device_id=device.index if on_gpu else None)
    with pipeline:
        source = fn.external_source(lambda: batch, device="gpu" if on_gpu else "cpu", layout="HWC", no_copy=True)
        pipeline.set_outputs(graph(source))
    while True:
        yield pipeline.run()[0]


def stacked(outputs: Any) -> torch.Tensor:
    return torch.stack([from_dlpack(outputs[index]) for index in range(len(outputs))])


def on_threads(work: Callable[[Any, Callable[[int], bool]], None], shares: Sequence[Any]) -> Counts:
    """`work` reports its frames, and is told False when it should stop."""
    counts: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    stop = threading.Event()

    def report(count: int) -> bool:
        counts.put(count)
        return not stop.is_set()

    with ThreadPoolExecutor(len(shares)) as pool:
        futures = [pool.submit(work, share, report) for share in shares]
        for future in futures:
            future.add_done_callback(lambda _: counts.put(None))
        try:
            for _ in futures:
                yield from filter(None, iter(counts.get, None))
        finally:
            stop.set()
    for future in futures:
        future.result()
