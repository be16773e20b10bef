"""Compares one pass of a `LoadImages` with plain OpenCV, and describes the bytes that differ."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from yolo_dali import LoadImages
from yolo_dali.cli import plain_opencv
from yolo_dali.loaders.base import Output
from yolo_dali.runtime.logs import fallback_log
from yolo_dali.sources.content import JPEG_START


@dataclass(frozen=True)
class LoaderSettings:
    """The arguments of `LoadImages`, and then those of its `batches`."""

    img_size: int | Sequence[int] = 640
    stride: int = 32
    auto: bool = True
    vid_stride: int = 1
    device: str | None = None
    output: Output = "numpy"
    interval: float | None = None
    start: float | None = None
    end: float | None = None
    shard_id: int = 0
    num_shards: int = 1
    memory_budget: int | None = None
    batch: int | None = None
    dtype: str = "uint8"
    originals: bool = True

    def loader(self, source: str | list[str]) -> LoadImages:
        own = {name: value for name, value in vars(self).items() if name not in ("batch", "dtype", "originals")}
        return LoadImages(source, **own, on_error="skip")


@dataclass
class Verdict:
    file: str
    decoder: str = "none"
    reason: str = ""
    frames: int = 0
    opencv_frames: int = 0
    differing_bytes: int = 0
    first_difference: str = ""
    picture: str = ""
    gpu_expected: bool = True
    seconds: float = 0.0

    @property
    def matches(self) -> bool:
        return not self.first_difference and self.frames == self.opencv_frames

    @property
    def is_proved(self) -> bool:
        """Says whether the GPU decoded the whole file exactly. After a fallback, `decoder` names one on the CPU."""
        return self.matches and self.frames > 0 and self.decoder in ("nvdec", "nvjpeg")


class _Item(NamedTuple):
    path: str
    im: Any
    im0: Any
    number: int | None = None


class _Items:
    """Hands out the loader's frames file by file."""

    def __init__(self, loader: LoadImages, settings: LoaderSettings) -> None:
        self._rest = self._read(loader, settings)
        self.next = next(self._rest, None)

    def of(self, file: str) -> Iterator[_Item]:
        while (item := self.next) and item.path == file:
            self.next = next(self._rest, None)
            yield item

    @staticmethod
    def _read(loader: LoadImages, settings: LoaderSettings) -> Iterator[_Item]:
        if settings.batch is None:
            yield from (_Item(*item[:3]) for item in loader)
            return
        for batch in loader.batches(settings.batch, getattr(torch, settings.dtype), originals=settings.originals):
            originals = batch.originals if settings.originals else itertools.repeat(None)
            yield from map(_Item, batch.paths, batch.images, originals, batch.frame_numbers)


def compare(
    source: str | list[str], settings: LoaderSettings, pictures: Path, on_frame: Callable[[int], None] = lambda _: None
) -> Iterator[Verdict]:
    """Yields each file's verdict. One loader reads them all, since a file's place decides what a stride takes."""
    fallback_log.setLevel(logging.ERROR)  # The verdicts give the reasons.
    with LoadImages(source, device="cpu") as whole:
        listed = list(zip(range(len(whole)), whole.files, whole.video_flag, strict=True))
    first_video = next((place for place, _, is_video in listed if is_video), None)
    picking = settings.vid_stride, settings.interval, settings.start, settings.end
    with settings.loader(source) as loader:
        items, share = _Items(loader, settings), listed[settings.shard_id :: settings.num_shards]
        for index, (place, file, is_video) in enumerate(share):
            verdict, began = Verdict(file), time.perf_counter()
            picture = pictures / f"{place}-{Path(file).stem[:50]}.png"
            # A file that we refuse, such as one past the pixel limit, is not handed to OpenCV either.
            if file not in loader.skipped:
                ours = items.of(file)
                for sample in plain_opencv.samples(file, *picking, is_first=place == first_video):
                    if item := next(ours, None):
                        _compare_frame(verdict, item, sample, settings, picture)
                        verdict.frames += 1
                    verdict.opencv_frames += 1
                    on_frame(verdict.frames)
                if index + 1 == len(share) or share[index + 1][1] != file:  # A list may name a file twice.
                    verdict.frames += sum(1 for _ in ours)
                verdict.gpu_expected = verdict.opencv_frames > 0 and (is_video or _is_jpeg(file))
            if file in loader.skipped:
                verdict.reason = loader.skipped[file]
            elif decoder := loader.decoders.get(file):
                verdict.decoder, verdict.reason = decoder.name, decoder.reason
            verdict.seconds = round(time.perf_counter() - began, 3)
            yield verdict
        while stray := items.next:
            yield Verdict(stray.path, reason="it came out of turn", frames=sum(1 for _ in items.of(stray.path)))


def _compare_frame(
    verdict: Verdict, item: _Item, sample: plain_opencv.Sample, settings: LoaderSettings, picture: Path
) -> None:
    expected: Any = plain_opencv.model_input(sample.image, settings.img_size, settings.auto, settings.stride)
    if settings.dtype != "uint8":
        # Scale it as detect.py does, and on the same device, since a GPU rounds a division in another way.
        expected = torch.from_numpy(expected).to(item.im.device).to(getattr(torch, settings.dtype)) / 255
    pairs = [("im0", np.asarray(item.im0), sample.image)] if settings.originals else []
    for name, ours, theirs in (*pairs, ("im", _as_bytes(item.im), _as_bytes(expected))):
        count = differing_bytes(ours, theirs)
        if count and not verdict.first_difference:
            verdict.first_difference = f"frame {sample.number}, {name}: {describe(ours, theirs)}"
            verdict.picture = str(write_picture(picture, ours, theirs))
        verdict.differing_bytes += count
    if item.number not in (None, sample.number) and not verdict.first_difference:
        verdict.first_difference = f"frame {sample.number} is numbered {item.number}"


def _as_bytes(image: np.ndarray | torch.Tensor) -> np.ndarray:
    return image.cpu().contiguous().numpy().view(np.uint8) if isinstance(image, torch.Tensor) else image


def _is_jpeg(file: str) -> bool:
    with open(file, "rb") as content:
        return content.read(len(JPEG_START)) == JPEG_START


def differing_bytes(actual: np.ndarray, expected: np.ndarray) -> int:
    if actual.shape != expected.shape:
        return max(actual.size, expected.size)
    return int(np.count_nonzero(actual != expected))


def describe(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, and should be {expected.shape}"
    gap = np.abs(actual.astype(int) - expected)
    first = tuple(np.argwhere(gap)[0].tolist())
    return (
        f"{np.count_nonzero(gap)} of {gap.size} bytes differ, by up to {gap.max()}; "
        f"the first is at {first}: {actual[first]}, and should be {expected[first]}"
    )


def as_bgr(image: np.ndarray) -> np.ndarray:
    """Converts an RGB CHW picture to BGR HWC, and leaves one that is HWC as it is."""
    return image if image.shape[-1] == 3 else np.ascontiguousarray(image[::-1].transpose(1, 2, 0))


def write_picture(path: Path, actual: np.ndarray, expected: np.ndarray) -> Path:
    """Draws the actual picture, the expected one, and their differing pixels in white, side by side."""
    pair = as_bgr(actual), as_bgr(expected)
    height, width = np.maximum(pair[0].shape[:2], pair[1].shape[:2])
    left, middle = (np.pad(p, ((0, height - p.shape[0]), (0, width - p.shape[1]), (0, 0))) for p in pair)
    mask = np.where((left != middle).any(axis=2, keepdims=True), 255, np.zeros_like(left))
    return write_png(path, np.hstack([left, middle, mask]))


def write_png(path: Path, image: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())
    return path
