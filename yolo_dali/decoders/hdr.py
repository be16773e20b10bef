"""HLG and PQ: the table that maps a video's colours as OpenCV does, and the metadata under which none can."""

import contextlib
import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_int, c_uint16, c_void_p
from typing import NamedTuple

import av
import cv2
import numpy as np
import torch
from av.sidedata.sidedata import Type

from yolo_dali.decoders import probes
from yolo_dali.device.card import Card
from yolo_dali.render.pictures import ColourTable, Conversion, Layout, PixelFormat
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.bitstream import HDR_PLUS, Framer
from yolo_dali.video.packet import Packet
from yolo_dali.video.tags import ColourTags

CANVAS_SIDE, CANVAS_FORMAT = 256, b"rgba64le"
UNSPECIFIED = 2
OUT_OF_REACH = "the colour mapping of this OpenCV build cannot be read; the opencv-python wheel's can"
NODES, STEP, WHITE = 65, 1024, 65535
STRIDES = np.array([NODES * NODES, NODES, 1], np.int32)
# A ranking of red, green, blue and the node's own level picks one of the 24 tetrahedra around a node. The gaps between
# the levels are the weights of its other corners.
LEVELS = ((0, 1, 3, 7), (0, 4, 6, 7), (0, 1, 12, 13), (0, 37, 110, 251))
CODECS, TRANSFERS = ("hevc", "vp9"), (16, 18)  # PQ and HLG
FULL_RANGE = 2
MAX_KEPT = 8  # A table takes 2.1 MiB.
TRIAL_HW = (262, 268)  # Enough colours to show up a table whose nodes are rounded otherwise.
# FFmpeg's record: fractions for x and y of red, green, blue and white, and for the least and the most light. Then
# whether the first eight are known, and the last two.
DISPLAY = struct.Struct("22i")
OTHER_MAPPING = (
    "OpenCV converts this HDR in a way the kernel does not "
    "(full range, chroma that is not sited at the left, an ARM build, or before OpenCV 4.13)"
)


class _Frame(ctypes.Structure):
    """The start of FFmpeg's `AVFrame`. Its later fields, here `rest`, move between versions."""

    _fields_ = (
        ("data", POINTER(c_uint16) * 8), ("linesize", c_int * 8), ("extended_data", c_void_p),
        ("width", c_int), ("height", c_int), ("nb_samples", c_int), ("format", c_int), ("rest", c_int * 64),
    )  # fmt: skip

    def pixels(self) -> np.ndarray:
        return np.ctypeslib.as_array(self.data[0], (self.height, self.linesize[0] // 8, 4))[:, : self.width]


@contextlib.contextmanager
def colour_mapping(tags: ColourTags, display: bytes) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Gives the function by which OpenCV's swscale maps rows of 16-bit RGB. OpenCV itself shows only 8 bits."""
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

        def mapped(colours: np.ndarray) -> np.ndarray:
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
    """Opens OpenCV's own library, whose handle also finds the FFmpeg that it is linked with, and no other."""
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


def measure_table(mapped: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns each node's red, green, blue and one unused value, in 16 bits. `mapped` takes rows of colours.

    The table has a node at every 1024th value of 16-bit RGB, and a colour that lies on a node maps to that node's
    value. The outermost nodes lie at 65536, just out of reach, so their values are worked out from colours nearby.
    """
    nodes = np.indices((NODES,) * 3, np.int32).reshape(3, -1).T
    seen = mapped(np.minimum(nodes * STEP, WHITE))
    # Beside an outer node, 1/1024 of a colour is an inner node's. Rounding leaves one value possible, or two.
    inner = seen[np.minimum(nodes, NODES - 2) @ STRIDES]
    is_outer = (nodes == NODES - 1).any(1, keepdims=True)
    low = np.maximum(-((inner - STEP * seen) // (STEP - 1)), 0)
    high = np.where(is_outer, np.minimum((STEP * seen - inner) // (STEP - 1) + 1, WHITE), low)
    for levels in LEVELS:
        offsets = np.array(list(itertools.permutations(levels)), np.int32)
        colours = (nodes[(low < high).any(1), None] * STEP + offsets[:, :3] - offsets[:, 3:]).reshape(-1, 3)
        colours = np.maximum(colours[(colours <= WHITE).all(1)], 0)
        _narrow(low, high, colours, mapped(colours))
    if (low > high).any():
        raise NotExact("OpenCV maps HDR colours in a way the kernel does not")
    return np.pad(low.astype(np.uint16), [(0, 0), (0, 1)])


def _narrow(low: np.ndarray, high: np.ndarray, colours: np.ndarray, seen: np.ndarray) -> None:
    """Rules out the values of each colour's nearest node that cannot have given what was seen."""
    nearest = (colours + STEP // 2) // STEP @ STRIDES
    cell, parts = np.divmod(colours, STEP)
    # A colour is a blend of the corners at which it arrives as each of its parts is rounded up in turn.
    bounds = np.pad(np.sort(parts), [(0, 0), (1, 1)], constant_values=(0, STEP))
    least, most, own_weight = (np.zeros_like(seen) for _ in range(3))
    for below, above in itertools.pairwise(bounds.T[..., None]):
        corner, weight = (cell + (parts >= above)) @ STRIDES, above - below
        least += weight * low.take(corner, 0)
        most += weight * high.take(corner, 0)
        own_weight += weight * (corner == nearest)[:, None]
    doubt = own_weight * (high - low).take(nearest, 0)
    for bound, step, is_ruled_out in (
        (low, 1, (most - doubt) // STEP < seen),
        (high, -1, (least + doubt) // STEP > seen),
    ):
        which, channel = np.nonzero(is_ruled_out)
        bound[nearest[which], channel] += step  # Once for a node, however often it is listed.


class Metadata(NamedTuple):
    """All that decides the mapping. Dolby Vision, light levels and ambient light play no part."""

    tags: ColourTags
    display: bytes


class Mappings:
    """Keeps the latest colour tables; a dropped one lives on while a picture needs it. Get it with `card.keep`."""

    def __init__(self, card: Card) -> None:
        self._card, self._making = card, threading.Lock()
        self._kept = functools.lru_cache(MAX_KEPT)(self._probe)

    def of(self, frame: av.VideoFrame, tags: ColourTags) -> tuple[Conversion, ColourTable]:
        metadata = Metadata(tags._replace(codec="hevc"), _display_of(frame))  # PyAV's libvpx is built for 8 bits alone.
        with self._making:
            if not (mapping := self._kept(metadata)):
                raise NotExact(OTHER_MAPPING)
        return mapping

    def release(self) -> None:
        self._kept.cache_clear()

    def _probe(self, metadata: Metadata) -> tuple[Conversion, ColourTable] | None:
        tags, card = metadata.tags, self._card
        if probes.opencv_version() < (4, 13) or tags.range == FULL_RANGE or tags.siting.right:
            return None  # The probe would take a second to say so.
        if not (trial := probes.tagged_trial(tags, TRIAL_HW, {"x265-params": _x265_parameters(metadata.display)})):
            return None
        frame, shown = trial
        table = self._table(tried := Metadata(tags, _display_of(frame)))
        with card.working():
            planes = card.upload(torch.from_numpy(probes.as_from_nvdec(frame)))
            pixels = PixelFormat(Layout.P010, TRIAL_HW, table=table)
            if not (found := probes.matching_conversion(card, planes, pixels, tags.siting, shown)):
                return None
        # A container may describe a display more finely than the trial's stream can, or only in part.
        return found[1], table if tried == metadata else self._table(metadata)

    def _table(self, metadata: Metadata) -> ColourTable:
        with colour_mapping(*metadata) as mapped:
            nodes = torch.from_numpy(measure_table(mapped).view(np.uint8))
        with self._card.working():
            return ColourTable(metadata, self._card.upload(nodes))


def _display_of(frame: av.VideoFrame) -> bytes:
    try:
        found = frame.side_data.get(Type.MASTERING_DISPLAY_METADATA)
    except ValueError:
        raise NotExact("the HDR video has side data that PyAV does not know") from None
    return b"" if found is None else bytes(found)[: DISPLAY.size]


def _x265_parameters(display: bytes) -> str:
    parameters = probes.ENCODERS["hevc"][1]["x265-params"]
    if display:
        numbers = DISPLAY.unpack(display)
        values = [above / (below or 1) for above, below in zip(numbers[:20:2], numbers[1:20:2], strict=True)]
        units = [round(value * 50000) for value in values[:8]] + [round(value * 10000) for value in values[8:]]
        parameters += ":master-display=G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*units)
    return parameters


class SteadyMetadata:
    """A framer that refuses what a container may attach to single packets. The core watches the stream itself."""

    def __init__(self, framer: Framer) -> None:
        self._frame = framer.frame

    def frame(self, coded: av.Packet) -> Packet:
        if coded.has_sidedata("dynamic_hdr10_plus"):
            raise NotExact(HDR_PLUS)
        if coded.has_sidedata("mastering_display_metadata"):
            raise NotExact("the container gives single frames a mastering display")
        return self._frame(coded)
