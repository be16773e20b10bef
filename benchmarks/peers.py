"""Other GPU loaders, as their own examples use them. None gives OpenCV's bytes. torchcodec is optional."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from nvidia.dali import Pipeline, fn, types
from torch.utils.dlpack import from_dlpack

from benchmarks.contenders import BATCH, Counts, on_threads
from yolo_dali.cli import plain_opencv
from yolo_dali.render.geometry import PAD_GREY, Fit
from yolo_dali.runtime.limits import usable_cores

STOCK_IMAGES = 64

Batches = Iterator[torch.Tensor]


def first_batch(name: str, batches: Callable[[], Batches]) -> torch.Tensor | None:
    """None, with a word, if the peer cannot run. Importing is no test: torchcodec looks for FFmpeg only when used."""
    try:
        return next(batches()).cpu()
    except (ImportError, OSError, RuntimeError) as error:
        print(f"{name} is left out: {str(error).strip().partition(chr(10))[0]}")
        return None


def counted(batches: Callable[[], Batches]) -> Counts:
    yield from map(len, batches())


def stock_dali(files: Sequence[str], device: torch.device, auto: bool) -> Batches:
    """DALI's file reader, its GPU decoder, resize and pad. It never ends."""
    output_hw = Fit((640, 640), auto=auto).place(next(plain_opencv.frames(files[0])).shape[:2]).output_hw
    pipeline = Pipeline(batch_size=STOCK_IMAGES, num_threads=usable_cores(), device_id=device.index, exec_dynamic=True)
    with pipeline:
        images = fn.decoders.image(fn.readers.file(files=list(files))[0], device="mixed")
        resized = fn.resize(images, resize_longer=640, interp_type=types.INTERP_LINEAR, antialias=False)
        padding: dict[str, Any] = {"crop": output_hw, "out_of_bounds_policy": "pad", "fill_values": PAD_GREY}
        pipeline.set_outputs(fn.crop_mirror_normalize(resized, dtype=types.UINT8, output_layout="CHW", **padding))
    while True:
        yield from_dlpack(pipeline.run()[0].as_tensor())


def stock_letterbox_of_1080p(images: Any) -> Any:
    """Letterboxes 1080p images to 384x640 with DALI's resize, crop and transpose."""
    resized = fn.resize(images, size=(360, 640), interp_type=types.INTERP_LINEAR, antialias=False)
    padded = fn.crop(resized, crop=(384, 640), out_of_bounds_policy="pad", fill_values=PAD_GREY)
    return fn.transpose(padded, perm=[2, 0, 1])


def torchcodec(files: Sequence[str], device: torch.device, part: int = 0, parts: int = 1) -> Batches:
    """One of so many equal parts of each file."""
    for file in files:
        decoder = importlib.import_module("torchcodec.decoders").VideoDecoder(
            file, device=str(device), seek_mode="approximate"
        )
        start, end = (len(decoder) * index // parts for index in (part, part + 1))
        for at in range(start, end, BATCH):
            yield _letterbox(decoder.get_frames_in_range(at, min(at + BATCH, end)).data)


def torchcodec_on_threads(files: Sequence[str], device: torch.device, threads: int) -> Counts:
    """The frames come in no order. With fewer files than threads, each thread takes a part of every file."""

    def work(index: int, report: Callable[[int], bool]) -> None:
        has_enough = len(files) >= threads
        batches = torchcodec(files[index::threads], device) if has_enough else torchcodec(files, device, index, threads)
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            all(report(len(batch)) for batch in batches)
        stream.synchronize()

    return on_threads(work, range(threads))


def _letterbox(rgb: torch.Tensor) -> torch.Tensor:
    place = Fit((640, 640)).place((rgb.shape[2], rgb.shape[3]))
    resized = torch.nn.functional.interpolate(rgb.half(), place.resized_hw, mode="bilinear").round().byte()
    below, right = (whole - side for whole, side in zip(place.output_hw, place.resized_hw, strict=True))
    return torch.nn.functional.pad(
        resized, (place.left, right - place.left, place.top, below - place.top), value=PAD_GREY
    )
