"""Decodes MJPEG video with the JPEG kernels, where they give OpenCV's bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from ctypes import Structure, c_int, c_int64, c_void_p, pointer

import av
import cv2
import numpy as np

from yolo_dali.decoders import jpeg_files, mjpeg_batches, probes
from yolo_dali.decoders.events import DecoderName
from yolo_dali.decoders.mjpeg_batches import BATCH_BYTES, CodedFrames, SharedBatches
from yolo_dali.device.card import Card
from yolo_dali.render.pictures import Conversion, Layout, Pictures, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.runtime import core
from yolo_dali.runtime.errors import NotExact, Retouched
from yolo_dali.video.bitstream import INTERLACED, PlainFramer
from yolo_dali.video.demux import is_interlaced
from yolo_dali.video.packet import UNWANTED, Packet, Role
from yolo_dali.video.tags import ColourTags, decode_alone

PIXEL_FORMATS = {Layout.YUV_422: "yuvj422p", Layout.YUV_420: "yuvj420p"}
ODD_CODEC_TAGS = ("AVRn", "AVDJ", "CJPG", "MTSJ")  # For these FFmpeg crops, reads other headers, or swaps U and V.
MISMATCH = "this OpenCV gives other pixels than the GPU kernels for MJPEG with these colour tags"
MAX_BATCH_FRAMES = 128
SAMPLING_FACTORS = {Layout.YUV_422: 0x211111, Layout.YUV_420: 0x221111}
TRIAL_HW = (70, 76)

_follow = core.function("jpeg_follow_video", c_int, c_void_p, c_void_p, c_int64)


class _Video(Structure):
    """Mirrors the `Video` of jpeg.c."""

    _fields_ = tuple((name, c_int) for name in ("layout", "height", "width", "has_had_own_codes"))

    def follow(self, coded: av.Packet) -> None:
        if refusal := _follow(pointer(self), coded.buffer_ptr, coded.size):
            raise mjpeg_batches.error_for(jpeg_files.REFUSALS[refusal])


class MjpegFramer(PlainFramer):
    """Checks every frame's headers, since even an unwanted frame can change what FFmpeg does with later ones."""

    def __init__(self) -> None:
        super().__init__()
        self._video = _Video()

    def _classify(self, coded: av.Packet, data: bytes) -> tuple[Role, bytes]:
        (video := self._video).follow(coded)
        return Role.RESET, b"%d %d %d" % (video.layout, video.height, video.width)


class MjpegDecoder:
    name: DecoderName = "nvjpeg"
    concurrency = 4

    def __init__(self, placement: Placement, stream: av.VideoStream, is_live: bool) -> None:
        self._card, self._stream, self._is_live = placement.decoding_card(), stream, is_live
        if (tag := stream.codec_context.codec_tag) in ODD_CODEC_TAGS:
            raise Retouched(f"FFmpeg has its own way with MJPEG that is tagged {tag}")

    def framer(self) -> MjpegFramer:
        return MjpegFramer()

    def pixel_format(self, key_packet: av.Packet) -> PixelFormat:
        (video := _Video()).follow(key_packet)
        layout, size_hw = Layout(video.layout), (video.height, video.width)
        frame = decode_alone(self._stream, key_packet)
        # FFmpeg takes a picture for a field if the container's is much taller.
        if frame.interlaced_frame or is_interlaced(self._stream) or (frame.height, frame.width) != size_hw:
            raise Retouched(INTERLACED)
        if frame.format.name != PIXEL_FORMATS[layout]:
            raise NotExact(f"the pixel format is {frame.format.name}, not {PIXEL_FORMATS[layout]}")
        if not (conversion := self._card.keep(_conversion_for, layout, ColourTags.of("mjpeg", frame))):
            raise NotExact(MISMATCH)
        return PixelFormat(layout, size_hw, probes.orientation_for(-frame.rotation % 360), conversion=conversion)

    def working_bytes(self, pixels: PixelFormat) -> int:
        """Estimates the memory that a batch takes for its coefficients and its scans."""
        return _batch_frames(pixels) * pixels.nbytes * 9 // 4

    @contextlib.contextmanager
    def session(self, key_packet: Packet, first_place: int = 0) -> Iterator[MjpegSession]:
        with self._card.working():
            yield MjpegSession(self._card, key_packet.format.pixels, self._is_live)


class MjpegSession:
    """Decodes packets of one format from `MjpegFramer`, which vouches for the size of their planes."""

    owed = 0

    def __init__(self, card: Card, pixels: PixelFormat, is_live: bool) -> None:
        self._card, self._pixels, self._batch_frames = card, pixels, _batch_frames(pixels)
        self._shared = card.keep(SharedBatches) if is_live else None

    def feed(self, packets: Sequence[Packet], is_last: bool = False, room: int = 0) -> Pictures | None:
        if not (frames := [packet.data for packet in packets if packet.place != UNWANTED]):
            return None
        count, nbytes = len(frames), self._pixels.nbytes
        planes = self._card.empty(max(count, room), nbytes)
        for first in range(0, count, self._batch_frames):
            run = CodedFrames(frames[first : first + self._batch_frames], planes.data_ptr() + first * nbytes, nbytes)
            if self._shared:
                self._shared.decode(run)
            else:
                mjpeg_batches.decode(self._card, [run])
            if run.error:
                raise type(run.error)(str(run.error))  # The run's own would form a cycle that holds the planes.
        return Pictures(self._pixels, planes if count >= room else planes[:count])


def _batch_frames(pixels: PixelFormat) -> int:
    return min(max(BATCH_BYTES // pixels.nbytes, 1), MAX_BATCH_FRAMES)


def _conversion_for(card: Card, layout: Layout, tags: ColourTags) -> Conversion | None:
    """Finds the conversion with which the kernels decode and draw a trial frame as OpenCV does."""
    noise = np.random.default_rng(0).integers(0, 256, (*TRIAL_HW, 3), dtype=np.uint8)
    noise[:, 32:] = noise[:, 32::8].repeat(8, axis=1)[:, : TRIAL_HW[1] - 32]  # FFmpeg has a shortcut for flat rows.
    file = cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, SAMPLING_FACTORS[layout]])[1].tobytes()
    if not (trial := probes.tagged_trial(tags, TRIAL_HW, {}, rewrite=lambda _: file)):
        return None
    pixels = PixelFormat(layout, TRIAL_HW)
    planes = card.empty(pixels.nbytes)
    mjpeg_batches.decode(card, [run := CodedFrames([file], planes.data_ptr(), planes.nbytes)])
    found = None if run.error else probes.matching_conversion(card, planes, pixels, tags.siting, trial[1])
    return found[1] if found else None
