"""Calls the swscale inside the installed OpenCV, whose own interface gives only 8 bits of each colour."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_int, c_uint16, c_void_p

import cv2
import numpy as np

from yolo_dali.render.pictures import Pixels
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.tags import ColourTags

CANVAS_SIDE, CANVAS_FORMAT = 256, b"rgba64le"
UNSPECIFIED = 2
OUT_OF_REACH = "the colour mapping of this OpenCV build cannot be read; the opencv-python wheel's can"


class _Frame(ctypes.Structure):
    """The start of FFmpeg's `AVFrame`. Its later fields, here `rest`, move between versions."""

    _fields_ = (
        ("data", POINTER(c_uint16) * 8), ("linesize", c_int * 8), ("extended_data", c_void_p),
        ("width", c_int), ("height", c_int), ("nb_samples", c_int), ("format", c_int), ("rest", c_int * 64),
    )  # fmt: skip

    def pixels(self) -> Pixels:
        return np.ctypeslib.as_array(self.data[0], (self.height, self.linesize[0] // 8, 4))[:, : self.width]


@contextlib.contextmanager
def colour_mapping(tags: ColourTags, display: bytes) -> Iterator[Callable[[Pixels], Pixels]]:
    """Gives the function that maps rows of 16-bit RGB as OpenCV does for a video with this metadata."""
    ffmpeg = _ffmpeg_of_opencv()
    with contextlib.ExitStack() as owned:
        source, target = _canvas(ffmpeg, owned), _canvas(ffmpeg, owned)
        # A new frame's primaries, transfer and matrix are its only three numbers in a row that are "unspecified".
        if (at := bytes(source.rest).find(bytes((c_int * 3)(*[UNSPECIFIED] * 3))) // 4) < 0:
            raise NotExact(OUT_OF_REACH)
        source.rest[at], source.rest[at + 1] = tags.primaries, tags.transfer
        if display:
            record = ffmpeg.av_mastering_display_metadata_create_side_data(ctypes.byref(source))
            ctypes.memmove(record, display, len(display))
        context = c_void_p(ffmpeg.sws_alloc_context())
        owned.callback(ffmpeg.sws_freeContext, context)

        def mapped(colours: Pixels) -> Pixels:
            pages = np.zeros((-(-len(colours) // CANVAS_SIDE**2), CANVAS_SIDE, CANVAS_SIDE, 4), np.uint16)
            listed = pages.reshape(-1, 4)[: len(colours), :3]
            listed[:] = colours
            for page in pages:
                source.pixels()[:] = page
                if ffmpeg.sws_scale_frame(context, ctypes.byref(target), ctypes.byref(source)) < 0:
                    raise NotExact("OpenCV cannot map the colours of this HDR video")
                page[:] = target.pixels()
            return listed.astype(np.int32)

        yield mapped


def _ffmpeg_of_opencv() -> ctypes.CDLL:
    """A library's handle also finds the functions of the libraries that it is linked with, and no others."""
    try:
        ffmpeg = ctypes.CDLL(vars(cv2)["_native"].__file__)
        ffmpeg.av_frame_alloc.restype = POINTER(_Frame)
        ffmpeg.av_mastering_display_metadata_create_side_data.restype = c_void_p
        ffmpeg.sws_alloc_context.restype = c_void_p
        ffmpeg.sws_test_frame  # noqa: B018  Only a swscale that maps colours has it.
    except (AttributeError, KeyError, OSError):
        raise NotExact(OUT_OF_REACH) from None
    return ffmpeg


def _canvas(ffmpeg: ctypes.CDLL, owned: contextlib.ExitStack) -> _Frame:
    address = ffmpeg.av_frame_alloc()
    frame = address[0]
    owned.callback(ffmpeg.av_frame_free, ctypes.byref(address))
    frame.width, frame.height, frame.format = CANVAS_SIDE, CANVAS_SIDE, ffmpeg.av_get_pix_fmt(CANVAS_FORMAT)
    if ffmpeg.av_frame_get_buffer(address, 0) < 0:
        raise MemoryError
    return frame
