"""Reads still images with OpenCV: the reference itself, and so the fallback."""

import mmap
import os
import stat

import cv2
import numpy as np

from yolo_dali.decoders.events import Decoded, Decoder, Event, Problem, Routed
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.arguments import MAX_PIXELS
from yolo_dali.sources.content import JPEG_END, JPEG_START, jpeg_markers
from yolo_dali.sources.memory import AsFile, InMemory, Source
from yolo_dali.video.capture import read_image

WITHOUT_WAITING = os.O_RDONLY | os.O_NONBLOCK  # Opening a pipe waits for a writer, and nothing interrupts that.
TOO_LARGE = f"its header claims more than OpenCV's limit of {MAX_PIXELS:,} pixels, or {2**20:,} on a side"
FEW_LEVELS = 32
CUT_OFF = "cut off: the end of the picture is missing"
FLATTENED = (
    f"its 16-bit values shrink to at most {FEW_LEVELS} grey levels, as they do in YOLOv5, so a model will see little; "
    "stretch them to 8 bits first"
)


def read(file: int, source: Source, route: Decoder, spare: SpareFrames | None) -> list[Event]:
    """Returns an image's events, which end with its picture. An image that OpenCV refuses is unreadable."""
    if isinstance(source, InMemory):
        if source.problem:
            return [Problem(file, source.problem, lost="all")]
        if not isinstance(source.content, bytes):
            return [Routed(file, route), Decoded.still(Pictures.from_bgr(source.content.copy()), [file])]
    try:
        opened = AsFile(source)
        problems = [Problem(file, CUT_OFF)] if _is_cut_off_jpeg(opened.path) else []
        pixels = read_image(opened.path)
        if pixels is None:
            raise ValueError(_why_unreadable(opened.path))
        if pixels.size > 3 * MAX_PIXELS:  # OpenCV's own limit can be raised.
            raise ValueError(TOO_LARGE)
        remarks = [Problem(file, FLATTENED, lost="none")] if _is_flattened(opened.path, pixels) else []
    except OSError as error:
        cause = str(error.strerror).lower()
    except cv2.error as error:
        cause = TOO_LARGE if "CV_IO_MAX_IMAGE" in error.err else f"OpenCV refuses it ({error.err})"
    except ValueError as error:
        cause = str(error)
    else:
        picture = Pictures.from_bgr(spare.copy(pixels) if spare else pixels)
        return [Routed(file, route), *problems, *remarks, Decoded.still(picture, [file])]
    return [Problem(file, cause, lost="all")]


def _why_unreadable(path: str) -> str:
    if (stored := read_image(path, cv2.IMREAD_UNCHANGED)) is not None and stored.itemsize > 2:
        return f"its samples are {stored.dtype}, which OpenCV does not turn into 8 bits; save it with 8 or 16 bits"
    return "it is damaged, or not in a format that OpenCV reads"


def _is_flattened(path: str, pixels: np.ndarray) -> bool:
    """Tells whether a 16-bit picture has lost its contrast. Only a picture with few levels is read a second time."""
    some = np.s_[:: max(len(pixels) // 32, 1), :: max(pixels.shape[1] // 32, 1)]
    if np.count_nonzero(np.bincount(pixels[some].ravel())) > FEW_LEVELS:
        return False
    stored = read_image(path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    return stored is not None and stored.dtype == np.uint16 and len(np.unique(stored[some])) > FEW_LEVELS


def _is_cut_off_jpeg(path: str) -> bool:
    """Tells whether a JPEG lacks its end marker. libjpeg makes up the rest of such a picture, and reports no error."""
    with open(path, "rb", opener=lambda name, _: os.open(name, WITHOUT_WAITING)) as file:
        if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            raise ValueError("it is not a regular file")
        if file.read(2) != JPEG_START[:2] or os.pread(file.fileno(), 2, status.st_size - 2) == JPEG_END:
            return False
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return all(code != JPEG_END[1] for code, _ in jpeg_markers(content))
