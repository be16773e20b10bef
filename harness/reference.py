"""What YOLOv5's loader does, in plain OpenCV. It shares no code with the loaders.

test_reference.py holds it, and so the reference of `yolo-dali check`, to the real thing.
"""

from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from yolo_dali.cli import plain_opencv

STILLS = {".bmp", ".dng", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp", ".pfm"}
VERSION = tuple(map(int, cv2.__version__.split(".")[:2]))
IS_OLD = VERSION < (4, 13)
ATTRIBUTES = ("mode", "count", "frame", "frames", "orientation", "nf", "files", "video_flag")
CAPTURE_PROPERTIES = [
    getattr(cv2, f"CAP_PROP_{name}") for name in ("FPS", "FRAME_WIDTH", "FRAME_HEIGHT", "POS_FRAMES", "POS_MSEC")
]


class Step(NamedTuple):
    """One yield, with all that a caller can read at that moment."""

    path: str
    im: np.ndarray
    im0: np.ndarray
    label: str
    capture: tuple | None
    attributes: dict


def describe(capture):
    return None if capture is None else tuple(capture.get(name) for name in CAPTURE_PROPERTIES)


def steps_of(loader):
    """Records any loader that has YOLOv5's interface."""
    for path, im, im0, capture, label in loader:
        attributes = {name: getattr(loader, name) for name in ATTRIBUTES if hasattr(loader, name)}
        yield Step(path, im, im0, label, describe(capture), attributes)


def boxed(image, size=640, stride=32, auto=True):
    """The letterbox of a BGR picture, as RGB CHW."""
    return plain_opencv.model_input(image, size, auto, stride)


def timed_frames(path):
    """Each frame of a video, with its time in seconds."""
    capture = cv2.VideoCapture(str(path))
    while (image := capture.read()[1]) is not None:
        yield image, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000


def frames(path):
    return [image for image, _ in timed_frames(path)]


def frames_mended(path):
    """OpenCV's frames, but FFmpeg's for those that this OpenCV garbles: interlaced ones, or those of a new format."""
    with av.open(str(path)) as container:
        pairs = list(zip(container.decode(video=0), frames(path), strict=True))

    def is_garbled(frame):
        return frame.format.name != pairs[0][0].format.name if IS_OLD else frame.interlaced_frame and VERSION <= (5, 0)

    return [
        own.to_ndarray(format="bgr24", interpolation="BICUBIC") if is_garbled(own) else image for own, image in pairs
    ]


def sampled(path, vid_stride=1, interval=None):
    """The frames of a first video that a stride or an interval picks, with their times by the rule in docs/files.md."""
    with av.open(str(path)) as container:
        from_zero = plain_opencv.counts_from_zero(container)
    return plain_opencv.sampled(cv2.VideoCapture(str(path)), from_zero, vid_stride, interval)


def steps(paths, img_size=640, stride=32, auto=True, vid_stride=1):
    ordered = sorted(str(Path(path).resolve()) for path in paths)
    stills = [path for path in ordered if Path(path).suffix.lower() in STILLS]
    videos = [path for path in ordered if path not in stills]
    total = len(ordered)
    state = {"nf": total, "files": stills + videos, "video_flag": [path in videos for path in stills + videos]}

    def enter(path):
        opened = cv2.VideoCapture(path)
        count, rotation = opened.get(cv2.CAP_PROP_FRAME_COUNT), opened.get(cv2.CAP_PROP_ORIENTATION_META)
        state.update(frame=0, frames=int(count / vid_stride), orientation=int(rotation))
        return opened

    def step(path, image, label):
        return Step(path, boxed(image, img_size, stride, auto), image, label, describe(capture), dict(state))

    capture = enter(videos[0]) if videos else None
    for place, path in enumerate(stills, 1):
        state.update(mode="image", count=place)
        yield step(path, cv2.imread(path), f"image {place}/{total} {path}: ")
    for place, path in enumerate(videos, len(stills) + 1):
        is_first = place == len(stills) + 1
        capture = capture if is_first else enter(path)
        for sample in plain_opencv.sampled(capture, vid_stride=vid_stride, is_first=is_first):
            state.update(mode="video", count=place - 1, frame=state["frame"] + 1)
            yield step(path, sample.image, f"video {place}/{total} ({state['frame']}/{state['frames']}) {path}: ")
