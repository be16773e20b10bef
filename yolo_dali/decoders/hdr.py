"""HLG and PQ: which table maps a video's colours as OpenCV does, and the metadata under which none can."""

from __future__ import annotations

import io
import struct
import threading
from typing import NamedTuple

import av
import numpy as np
import torch
from av.sidedata.sidedata import Type

from yolo_dali.decoders import probes
from yolo_dali.decoders.hdr_table import measure_table
from yolo_dali.decoders.swscale import colour_mapping
from yolo_dali.device.card import Card
from yolo_dali.render.draw import draws_the_same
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


class Mapping(NamedTuple):
    conversion: Conversion
    table: ColourTable


class Mappings:
    """Get it with `card.keep`. It holds those that were last used. A table lives on while any picture needs it."""

    def __init__(self, card: Card) -> None:
        self._card, self._making = card, threading.Lock()
        self._kept: dict[Metadata, Mapping | None] = {}

    def of(self, frame: av.VideoFrame, tags: ColourTags) -> Mapping:
        metadata = Metadata(tags._replace(codec="hevc"), _display_of(frame))  # PyAV's libvpx is built for 8 bits alone.
        with self._making:
            kept = self._kept
            kept[metadata] = mapping = kept.pop(metadata) if metadata in kept else self._probe(metadata)
            if len(kept) > MAX_KEPT:
                del kept[next(iter(kept))]
        if not mapping:
            raise NotExact(OTHER_MAPPING)
        return mapping

    def release(self) -> None:
        self._kept = {}

    def _probe(self, metadata: Metadata) -> Mapping | None:
        tags, card = metadata.tags, self._card
        is_old = probes.opencv_version() < (4, 13)
        if is_old or tags.range == FULL_RANGE or tags.siting.right:
            return None  # The probe would take a second to say so.
        try:
            clip = _trial_clip(metadata)
            with av.open(io.BytesIO(clip), "r") as container:
                trial = next(container.decode(video=0))
            if ColourTags.of(tags.codec, trial) != tags or (shown := probes.shown_by_opencv(clip)) is None:
                return None
            table = self._table(tried := Metadata(tags, _display_of(trial)))
            with card.working():
                planes = card.upload(torch.from_numpy(probes.as_from_nvdec(trial)))
                for _, conversion in probes.conversions(tags.siting):
                    pixels = PixelFormat(Layout.P010, TRIAL_HW, conversion=conversion, table=table)
                    if draws_the_same(card, planes, pixels, shown):
                        break
                else:
                    return None
            # A container may describe a display more finely than the trial's stream can, or only in part.
            return Mapping(conversion, table if tried == metadata else self._table(metadata))
        except av.FFmpegError:
            return None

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


def _trial_clip(metadata: Metadata) -> bytes:
    tags, x265 = metadata.tags, probes.ENCODERS["hevc"][1]["x265-params"]
    if metadata.display:
        numbers = DISPLAY.unpack(metadata.display)
        values = [above / (below or 1) for above, below in zip(numbers[:20:2], numbers[1:20:2], strict=True)]
        units = [round(value * 50000) for value in values[:8]] + [round(value * 10000) for value in values[8:]]
        x265 += ":master-display=G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*units)
    settings = dict(zip(("colorspace", "color_range", "color_primaries", "color_trc"), tags[2:6], strict=True))
    options = {"chroma_sample_location": probes.SITINGS[tags.siting], "x265-params": x265}
    return probes.encode_clip(
        probes.noise_frame(tags.pixel_format, TRIAL_HW), tags.codec, "matroska", settings, 0, **options
    )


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
