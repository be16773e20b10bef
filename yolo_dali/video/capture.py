"""Opens a file's video with OpenCV or PyAV. A cover picture is a stream too, and is passed over."""

import contextlib
import mmap
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import av
import cv2

from yolo_dali.render.pictures import Pixels
from yolo_dali.sources.memory import AsFile, Source
from yolo_dali.video.capture_options import transport_options

# Before version 19, PyAV refuses a file whose metadata is not UTF-8 unless it is told otherwise.
LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
UNUSED_OPTIONS = "The demuxer did not use these options"
COVER_RATE = 90_000  # What OpenCV reports for a cover, which has only FFmpeg's default clock.
NOT_FOOTAGE = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
# The names under which MP4 and ASF keep a cover. Other containers keep theirs after the tracks.
COVER_NAMES = re.compile(rb"covr(?=....data)|" + "WM/Picture".encode("utf-16-le"), re.DOTALL)


def open_capture(source: Source, threads: int = 0) -> cv2.VideoCapture:
    """Opens a video by FFmpeg alone, so that OpenCV does not take `%d` or digits for a sequence of images."""
    settings = cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads] if threads else []
    with _plain_name(source) as name:
        capture = cv2.VideoCapture(name, *settings)
        if capture.get(cv2.CAP_PROP_FPS) != COVER_RATE:
            return capture
        with without_cover(name) as uncovered:
            return cv2.VideoCapture(uncovered, *settings)


def open_container(path: str, headers_only: bool = False) -> av.container.InputContainer:
    """Opens a file with PyAV. `headers_only` keeps FFmpeg from decoding the first frames to learn about them."""
    options = transport_options(live=False) | {"fflags": "-genpts"}  # PyAV would add timestamps that OpenCV lacks.
    if headers_only:
        options["codec_whitelist"] = "none"
    with _plain_name(path) as name:
        return open_with_pyav(name, container_options=options)


def open_with_pyav(name: str, **settings: Any) -> av.container.InputContainer:
    # PyAV 19 warns of options that are meant for other protocols, and shows their values, which may be secrets.
    if not warnings.filters or getattr(warnings.filters[0][1], "pattern", "") != UNUSED_OPTIONS:
        warnings.filterwarnings("ignore", UNUSED_OPTIONS, module=__name__)
    return av.open(name, "r", **settings, **LENIENT_METADATA)


def read_image(path: str, flags: int = cv2.IMREAD_COLOR) -> Pixels | None:
    with _plain_name(path) as name:
        return cv2.imread(name, flags)


@contextlib.contextmanager
def _plain_name(source: Source) -> Iterator[str]:
    """Gives a name that OpenCV can open. It crashes on one that is not valid UTF-8, so such a file gets a link."""
    file = AsFile(source)
    if (path := file.path).isprintable():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, "file" + os.path.splitext(path)[1])
        os.symlink(os.path.abspath(path), link)
        yield link


def video_tracks(container: av.container.InputContainer) -> list[av.VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & NOT_FOOTAGE]


@contextlib.contextmanager
def without_cover(path: str) -> Iterator[str]:
    """Gives a name by which FFmpeg reads the file with the cover's name misspelt, and so finds no cover."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        spans, start = [], 0
        for at in [found.start() for found in COVER_NAMES.finditer(content)]:
            spans += [(start, at), (at + 2, at + 3)]  # The name's third byte stands in for its first.
            start = at + 1
        parts = (f"subfile,,start,{first},end,{end},,:/dev/fd/{file.fileno()}" for first, end in [*spans, (start, 0)])
        yield "concat:" + "|".join(parts)
