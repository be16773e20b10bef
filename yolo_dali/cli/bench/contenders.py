"""The ways of loading files that the benchmark times."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch.utils.dlpack import from_dlpack

import yolo_dali
from yolo_dali.cli import plain_opencv
from yolo_dali.cli.bench.measure import FINISHED
from yolo_dali.cores import usable_cores
from yolo_dali.device.card import Card
from yolo_dali.render.geometry import PAD_GREY, Fit
from yolo_dali.render.pictures import Pixels
from yolo_dali.sources import suffix_of
from yolo_dali.video.capture import open_container
from yolo_dali.video.demux import codec_of, coded_pictures, video_limits

BATCH = 32
STOCK_SEQUENCE = 30
CEILING_PACKETS = 600

Counts = Generator[int, None, None]


def our_batches(files: Sequence[str], device: torch.device, **settings: Any) -> Counts:
    with yolo_dali.LoadImages(files, device=device, **settings) as loader:
        yield from map(len, loader.batches(BATCH))
        yield FINISHED


def our_tuples(files: Sequence[str], device: torch.device) -> Counts:
    with yolo_dali.LoadImages(files, device=device) as loader:
        for _ in loader:
            yield 1
        yield FINISHED


def yolov5_loop(files: Sequence[str]) -> Counts:
    for file in files:
        for image in plain_opencv.frames(file):
            plain_opencv.model_input(image)
            yield 1


def opencv_pool(files: Sequence[str]) -> Counts:
    """With fewer files than threads, each thread reads them all, as it could if there were more."""

    def work(share: Sequence[str], report: Callable[[int], bool]) -> None:
        all(map(report, yolov5_loop(share)))

    # FFmpeg has threads of its own, so videos get half the cores.
    threads = usable_cores() if suffix_of(files[0]) in yolo_dali.IMG_FORMATS else max(usable_cores() // 2, 2)
    shares = [files[index::threads] if len(files) >= threads else files for index in range(threads)]
    return _on_threads(work, shares)


def nvdec_ceiling(file: str, card: Card) -> Counts:
    """All the decoders that the card can use, on the file's first packets, over and over. No frame is copied out."""
    with open_container(file) as container:
        stream = container.streams.video[0]
        codec = codec_of(stream)
        coded = list(itertools.islice(coded_pictures(card, stream, container.demux(stream)), CEILING_PACKETS))
    decoders = video_limits(card, codec).decoders
    started = threading.Barrier(decoders, timeout=60)

    def work(_: object, report: Callable[[int], bool]) -> None:
        with card.working():
            decoder = card.video_decoder()
            try:
                decoder.begin(codec, coded[0].pixels)
                decoder.feed(coded[0].unit.data, 0, False)
                started.wait()
                all(report(len(decoder.feed(item.unit.data, 0, False))) for item in itertools.cycle(coded))
            finally:
                decoder.close()

    return _on_threads(work, range(decoders))


def stock_dali_frames(file: str, device: torch.device) -> Iterator[torch.Tensor]:
    """DALI's video reader, resize and pad, as its own examples combine them. It never ends."""
    height, width = next(plain_opencv.frames(file)).shape[:2]
    geometry = Fit((640, 640)).place((height, width))
    pipeline = Pipeline(batch_size=1, num_threads=4, device_id=device.index)
    with pipeline:
        video = fn.readers.video(device="gpu", filenames=[file], sequence_length=STOCK_SEQUENCE, initial_fill=1)
        resized = fn.resize(video, size=geometry.resized_hw, interp_type=types.INTERP_LINEAR, antialias=False)
        padding = {"crop": geometry.output_hw, "out_of_bounds_policy": "pad", "fill_values": PAD_GREY}
        pipeline.set_outputs(fn.crop_mirror_normalize(resized, dtype=types.UINT8, output_layout="FCHW", **padding))
    while True:
        yield from_dlpack(pipeline.run()[0][0])


def stock_dali(file: str, device: torch.device) -> Counts:
    yield from map(len, stock_dali_frames(file, device))


def operator_frames(images: Sequence[Pixels], device: torch.device) -> Iterator[torch.Tensor]:
    """`yolo_dali.fn.letterbox` on pictures that are already on the device. It never ends."""
    on_gpu = device.type == "cuda"
    batch = torch.from_numpy(np.stack(images)).to(device) if on_gpu else np.stack(images)
    pipeline = Pipeline(batch_size=len(images), num_threads=4, device_id=device.index if on_gpu else None)
    with pipeline:
        source = fn.external_source(lambda: batch, device="gpu" if on_gpu else "cpu", layout="HWC", no_copy=True)
        pipeline.set_outputs(yolo_dali.fn.letterbox(source))
    while True:
        (outputs,) = pipeline.run()
        yield torch.stack([from_dlpack(outputs[index]) for index in range(len(images))])


def _on_threads(work: Callable[[Any, Callable[[int], bool]], None], shares: Sequence[Any]) -> Counts:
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
