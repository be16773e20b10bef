"""YOLOv5's way of reading a file, which `check`, `bench` and the parity suite measure us against.

On purpose, it shares no arithmetic with the loaders. It does open files as they do, so that it can read odd names,
and the frames of an intact file that OpenCV would lose.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import av
import cv2
import numpy as np

from yolo_dali.decoders.opencv_video import MendedCapture
from yolo_dali.sources.finding import kind_of
from yolo_dali.video.capture import open_capture, open_container, read_image

MIN_RETRIES, MAX_RETRIES = 256, 100_000  # A container's count of frames may be far too low, or far too high.


class Sample(NamedTuple):
    number: int
    seconds: float
    image: np.ndarray


def frames(path: str) -> Iterator[np.ndarray]:
    """Reads a file just as YOLOv5 does. Use it for timing, since the mending in `samples` would slow the loop."""
    if kind_of(path) == "image":
        yield from (sample.image for sample in samples(path))
        return
    capture = open_capture(path)
    while (image := capture.read()[1]) is not None:
        yield image


def samples(
    path: str,
    vid_stride: int = 1,
    interval: float | None = None,
    start: float | None = None,
    end: float | None = None,
    is_first: bool = True,
) -> Iterator[Sample]:
    """Yields an image, or the frames of a video that the settings pick."""
    if kind_of(path) == "image":
        if (image := read_image(path)) is not None:
            yield Sample(0, 0.0, image)
        return
    from_zero = False
    if interval or start or end:
        with contextlib.suppress(av.FFmpegError), open_container(path) as container:
            from_zero = counts_from_zero(container)
    for sample in sampled(MendedCapture(path), from_zero, vid_stride, interval, is_first):
        if end is not None and sample.seconds >= end:
            return
        if start is None or sample.seconds >= start:
            yield sample


def counts_from_zero(container: av.container.InputContainer) -> bool:
    return (container.start_time or 0) < 0 or container.format.name in ("avi", "asf")


def sampled(
    capture: cv2.VideoCapture | MendedCapture,
    from_zero: bool = False,
    vid_stride: int = 1,
    interval: float | None = None,
    is_first: bool = True,
) -> Iterator[Sample]:
    """Yields the frames that a stride or an interval picks, with their times by the rule in docs/files.md.

    YOLOv5 ends a stride on a wanted frame in a source's first video, and starts on one in the others.
    """
    rate = capture.get(cv2.CAP_PROP_FPS)
    period = 1 / rate if 0 < rate < 1000 else 1 / 25
    offset = seconds = 0.0
    stamp = slot = None
    for number in _grabbed(capture):
        earlier, stamp = stamp, round(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, 6)
        stamp = stamp if abs(stamp) < 1e9 else 0.0
        if earlier is None:
            offset, seconds = (-stamp, 0.0) if from_zero or stamp < 0 else (0.0, stamp)
        elif stamp == earlier or stamp == 0 < earlier:
            seconds += period
        else:
            offset = seconds + period - stamp if seconds - (stamp + offset) > 16 * period else offset
            seconds = max(seconds, stamp + offset)
        if (number + is_first) % vid_stride:
            continue
        image: np.ndarray | None = capture.retrieve()[1]
        if image is None:
            return
        earlier_slot, slot = slot, number if interval is None else (round(seconds, 6) + 1e-6) // interval
        if slot != earlier_slot:
            yield Sample(number, round(seconds, 6), image)


def _grabbed(capture: cv2.VideoCapture | MendedCapture) -> Iterator[int]:
    """Yields the number of each frame that can be grabbed. Unlike YOLOv5, it goes on after one that cannot."""
    failures = 0
    for number in itertools.count():
        if capture.grab():
            failures = 0
            yield number
            continue
        failures += 1
        if failures > max(MIN_RETRIES, min(capture.get(cv2.CAP_PROP_FRAME_COUNT) - number, MAX_RETRIES)):
            return


def model_input(
    image: np.ndarray, img_size: int | Sequence[int] = 640, auto: bool = True, stride: int = 32
) -> np.ndarray:
    """Returns the letterbox of a BGR picture, as RGB CHW."""
    limits = (img_size, img_size) if isinstance(img_size, int) else img_size
    scale = min(limits[0] / image.shape[0], limits[1] / image.shape[1])
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    rows, columns = (slack % stride if auto else slack for slack in (limits[0] - height, limits[1] - width))
    borders = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
    padded = cv2.copyMakeBorder(cv2.resize(image, (width, height)), *borders, cv2.BORDER_CONSTANT, value=[114] * 3)
    return np.ascontiguousarray(padded[..., ::-1].transpose(2, 0, 1))
