"""HLG and PQ: which table maps a video's colours as OpenCV does, and the metadata under which none can."""

import functools
import struct
import threading
from typing import NamedTuple

import av
import numpy as np
import torch
from av.sidedata.sidedata import Type

from yolo_dali.decoders import probes
from yolo_dali.decoders.swscale import colour_mapping, measure_table
from yolo_dali.device.card import Card
from yolo_dali.render.pictures import ColourTable, Conversion, Layout, PixelFormat
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.bitstream import HDR_PLUS, Framer
from yolo_dali.video.packet import Packet
from yolo_dali.video.tags import ColourTags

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
