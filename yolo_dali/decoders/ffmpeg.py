"""Decodes in software with PyAV. The kernel converts plain 4:2:0, and swscale the rest."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from yolo_dali.decoders import probes
from yolo_dali.decoders.events import DecoderName
from yolo_dali.decoders.probes import Look
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.device.card import Card, PinnedBlocks
from yolo_dali.render.pictures import Layout, Pictures, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.errors import Damaged, Interrupted, NotExact, Retouched
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.video.bitstream import MPEG_CODECS, Framer, MpegFramer, PassingFramer, PlainFramer, framer_for
from yolo_dali.video.demux import codec_of
from yolo_dali.video.packet import IN_ANY_PLACE, MAX_HELD_FRAMES, UNWANTED, Packet
from yolo_dali.video.tags import TAGS, ColourTags, decode_alone, padded_packet

MAX_SESSIONS, MAX_THREADS, LARGE_CAMERA_THREADS, LARGE_PIXELS = 32, 16, 4, 2_500_000
HELD_PICTURES, STAGING_BYTES = 6, 8 * 2**20
MIN_KERNEL_SIDE = 16
FRAME_THREADS, FRAME_THREAD_PIXELS = 3, 900_000
PARAMETERS = ("width", "height", "bits_per_coded_sample", "reorder_depth", *TAGS)
PRORES_TAGS = ("colorspace", "color_primaries", "color_trc")


class FfmpegDecoder:
    """Decodes a stream on the CPU. A camera may send whatever FFmpeg takes, since its frames are not numbered ahead."""

    name: DecoderName = "ffmpeg"
    _spare: SpareFrames | None = None

    def __init__(self, placement: Placement, stream: av.VideoStream, is_live: bool) -> None:
        self._stream, self._codec, self._is_live = stream, codec_of(stream), is_live
        if not probes.decodes_alike(self._codec):
            raise NotExact(f"PyAV is not known to decode {self._codec} video as OpenCV does")
        self.concurrency, self._threads = min(usable_cores(), MAX_SESSIONS), 1
        self._card = None
        with contextlib.suppress(NotExact):
            self._card = None if is_live else placement.decoding_card()
        # Fewer pieces on more threads each: every frame that waits on the host is fresh memory, which is slow.
        is_large = stream.codec_context.height * stream.codec_context.width >= FRAME_THREAD_PIXELS
        if is_large and not (self._card or is_live) and self._codec in ("h264", "hevc") and self.concurrency >= 8:
            self.concurrency, self._threads = self.concurrency // 2, FRAME_THREADS
        # The parameters are read now, since the sessions outlive the file.
        context = stream.codec_context
        self._implementation, self._parameters = context.name, {name: getattr(context, name) for name in PARAMETERS}
        if is_live or self._codec not in ("h264", "hevc"):  # Their framer puts the headers into the packets.
            self._parameters |= {"extradata": context.extradata}
        if context.codec_tag.strip("\0") and context.codec_tag.isascii():
            self._parameters |= {"codec_tag": context.codec_tag}

    def for_piece(self, threads: int, spare: SpareFrames | None = None) -> FfmpegDecoder:
        """Returns a copy that uses at least so many threads, and moves each picture into `spare` memory."""
        other = copy.copy(self)
        other._threads, other._spare = min(max(threads, self._threads), MAX_THREADS), spare
        return other

    def framer(self) -> Framer:
        context = self._stream.codec_context
        if self._is_live:
            return PassingFramer()
        if self._codec in MPEG_CODECS:
            return MpegFramer(self._codec, context.extradata or b"", context.reorder_depth)
        if self._codec in ("h264", "hevc", "vp8", "vp9"):
            is_trusted = self._codec.startswith("vp") or probes.adds_grain_alike()
            return framer_for(self._codec, context.extradata or b"", context.reorder_depth, is_trusted)
        return PlainFramer()

    def pixel_format(self, key_packet: av.Packet) -> PixelFormat:
        try:
            frame = decode_alone(self._stream, key_packet)
        except Damaged:
            if not self._is_live:
                raise
            return PixelFormat(Layout.BGR, (0, 0))  # A recovery point shows nothing on its own.
        if self._codec == "prores" and any(getattr(frame, tag) != self._parameters[tag] for tag in PRORES_TAGS):
            raise NotExact("the container and the stream disagree on the colour tags")  # FFmpegs differ in whose hold.
        size_hw, orientation = (frame.height, frame.width), probes.orientation_for(-frame.rotation % 360)
        if self._card and _suits_the_kernel(frame):
            with contextlib.suppress(NotExact):
                if found := self._card.keep(probes.conversion_for, ColourTags.of("h264", frame)):
                    self._planar_look = Look.of(frame)
                    return PixelFormat(Layout.YUV_420, size_hw, orientation, found[1])
        probes.swscale_settings(Look.of(frame))
        return PixelFormat(Layout.BGR, size_hw, orientation)

    def working_bytes(self, pixels: PixelFormat) -> int:
        return HELD_PICTURES * pixels.nbytes

    def session(self, key_packet: Packet, first_place: int = 0) -> contextlib.nullcontext[FfmpegSession]:
        context = cast(av.VideoCodecContext, av.CodecContext.create(self._implementation, "r"))
        pixels = key_packet.format.pixels
        for name, value in self._parameters.items():
            setattr(context, name, value)
        is_large_camera = self._is_live and pixels.nbytes > 3 * LARGE_PIXELS  # Each thread delays it by a frame.
        context.thread_type, context.thread_count = "AUTO", LARGE_CAMERA_THREADS if is_large_camera else self._threads
        if self._codec == "h264" and self._threads > 1:
            # One thread may hand a frame out before another has marked it as damaged, but errors keep their order.
            context.options = {"err_detect": "explode"}
        planar = (self._card, self._planar_look) if self._card and pixels.layout is Layout.YUV_420 else None
        return contextlib.nullcontext(FfmpegSession(context, pixels, first_place, planar, self._spare))


class FfmpegSession:
    """Decodes one piece. Each packet's stamp is replaced by its count, which tells whose frame has come out."""

    def __init__(
        self,
        context: av.VideoCodecContext,
        pixels: PixelFormat,
        first_place: int,
        planar: tuple[Card, Look] | None,
        spare: SpareFrames | None,
    ) -> None:
        self._context, self._pixels, self._next_place, self._planar = context, pixels, first_place, planar
        self._size_hw, self._spare = pixels.stored_hw, spare
        self._counts, self._reformatter = itertools.count(), VideoReformatter()
        self._places: dict[int, int] = {}
        self._conversions: dict[Look, dict[str, Any]] = {}

    @property
    def owed(self) -> int:
        return len(self._places)

    def feed(self, packets: Sequence[Packet], is_last: bool = False, room: int = 0) -> Pictures | None:
        frames = self._wanted_frames(packets, is_last)
        if self._planar:
            most = self.owed + sum(packet.place != UNWANTED for packet in packets)
            return self._uploaded(frames, *self._planar, max(most, room))
        images = list(map(self._converted, frames))
        return Pictures.from_bgr(*images) if images else None

    def _wanted_frames(self, packets: Sequence[Packet], is_last: bool) -> Iterator[av.VideoFrame]:
        for coded in itertools.chain(map(self._counted, packets), [None] * is_last):
            try:
                frames = self._context.decode(coded)
            except av.FFmpegError:
                raise Damaged("FFmpeg found damaged data") from None
            yield from filter(self._is_wanted, frames)
        if is_last and any(place != IN_ANY_PLACE for place in self._places.values()):
            raise Interrupted("FFmpeg drops a frame, as after a cut or a loss")

    def _counted(self, packet: Packet) -> av.Packet:
        coded = packet.coded or padded_packet(packet.data)
        coded.pts, coded.dts = (count := next(self._counts)), None
        if packet.place != UNWANTED:
            self._places[count] = packet.place
        if self._places.get(count - 2 * MAX_HELD_FRAMES) == IN_ANY_PLACE:  # A camera's packet may give no frame.
            del self._places[count - 2 * MAX_HELD_FRAMES]
        return coded

    def _is_wanted(self, frame: av.VideoFrame) -> bool:
        if frame.is_corrupt:
            raise Damaged("FFmpeg found damaged data")
        if frame.rotation:
            raise NotExact("the stream has a rotation of its own, beside its container's")
        self._size_hw = self._size_hw if all(self._size_hw) else (frame.height, frame.width)
        if (frame.height, frame.width) != self._size_hw:
            raise NotExact("the picture changes size")
        place = self._places.pop(-1 if frame.pts is None else frame.pts, UNWANTED)
        if place >= 0 and place != self._next_place:
            raise Interrupted("FFmpeg drops a frame, or shows it in another order than the stream gives")
        self._next_place += place >= 0
        return place != UNWANTED

    def _converted(self, frame: av.VideoFrame) -> np.ndarray:
        if (look := Look.of(frame)) not in self._conversions:
            self._conversions[look] = probes.swscale_settings(look)
        image = probes.to_bgr(frame, self._reformatter, self._conversions[look], self._pixels.orientation)
        return self._spare.copy(image) if self._spare else image

    def _uploaded(self, frames: Iterator[av.VideoFrame], card: Card, look: Look, room: int) -> Pictures | None:
        """Uploads the frames' planes a few at a time, while they are still in the processor's cache."""
        nbytes, written = self._pixels.nbytes, 0
        with card.working():
            buffer, stream, step = card.empty(room, nbytes), card.thread_stream(), max(STAGING_BYTES // nbytes, 1)
            staging = card.keep(PinnedBlocks).array(step * nbytes).reshape(step, nbytes)
            while count := sum(_pack(frame, look, row) for row, frame in zip(staging, frames, strict=False)):
                stream.copy(buffer.data_ptr() + written * nbytes, staging.ctypes.data, count * nbytes)
                stream.wait()
                written += count
        return Pictures(self._pixels, buffer[:written]) if written else None


def _suits_the_kernel(frame: av.VideoFrame) -> bool:
    is_even = not (frame.height % 2 or frame.width % 2) and min(frame.height, frame.width) >= MIN_KERNEL_SIDE
    return is_even and frame.format.name in ("yuv420p", "yuvj420p") and not frame.interlaced_frame


def _pack(frame: av.VideoFrame, look: Look, row: np.ndarray) -> int:
    """Copies a frame's planes into the row without their padding. Returns 1, for the caller to count frames."""
    if Look.of(frame) != look:
        raise Retouched("the colour tags or the interlacing change within the file")
    at = 0
    for plane in frame.planes:
        height, width = plane.height, plane.width
        samples = np.ndarray((height, width), np.uint8, cast(Any, plane), strides=(plane.line_size, 1))
        row[at : (at := at + height * width)].reshape(height, width)[:] = samples
    return 1
