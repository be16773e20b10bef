"""Decodes MJPEG video with the JPEG kernels, where they give OpenCV's bytes."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from ctypes import Structure, c_int, c_int64, c_void_p, pointer
from dataclasses import dataclass, field

import av
import cv2
import numpy as np

from yolo_dali.decoders import jpeg_decoder, probes
from yolo_dali.decoders.events import DecoderName
from yolo_dali.device.card import Card, PinnedBlocks
from yolo_dali.render.pictures import Conversion, Layout, Pictures, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.runtime import core
from yolo_dali.runtime.errors import CardFailure, Damaged, NotExact, Retouched
from yolo_dali.video.bitstream import INTERLACED, PlainFramer
from yolo_dali.video.demux import is_interlaced
from yolo_dali.video.packet import UNWANTED, Packet, Role
from yolo_dali.video.tags import ColourTags, decode_alone

BATCH_BYTES = 64 * 2**20  # This counts the planes. Their coefficients take twice as much.
SHARED_BATCH_BYTES = 2 * BATCH_BYTES
PATIENCE_SECONDS, MAX_PATIENCE_SECONDS = 0.002, 0.012  # The first is for each other camera in the last batch.

# These reasons speak of still images, so a video gets other words.
REWORDED = {
    jpeg_decoder.NOT_JPEG: "a frame does not start as a JPEG does",
    jpeg_decoder.TOO_STRONG: "the MJPEG has coefficients so large that FFmpeg's variants may disagree",
}
DAMAGE = (jpeg_decoder.NOT_JPEG, *jpeg_decoder.DAMAGE, jpeg_decoder.DAMAGED)
PIXEL_FORMATS = {Layout.YUV_422: "yuvj422p", Layout.YUV_420: "yuvj420p"}
ODD_CODEC_TAGS = ("AVRn", "AVDJ", "CJPG", "MTSJ")  # For these FFmpeg crops, reads other headers, or swaps U and V.
MISMATCH = "this OpenCV gives other pixels than the GPU kernels for MJPEG with these colour tags"
MAX_BATCH_FRAMES = 128
SAMPLING_FACTORS = {Layout.YUV_422: 0x211111, Layout.YUV_420: 0x221111}
TRIAL_HW = (70, 76)

_follow = core.function("jpeg_follow_video", c_int, c_void_p, c_void_p, c_int64)


def error_for(reason: str) -> NotExact:
    return (Damaged if reason in DAMAGE else NotExact)(REWORDED.get(reason, reason))


@dataclass(eq=False, slots=True)
class CodedFrames:
    """Frames whose planes, of `frame_bytes` each, are to lie back to back on the GPU from `address` on."""

    frames: Sequence[bytes]
    address: int
    frame_bytes: int
    error: NotExact | None = None


def decode(card: Card, runs: Sequence[CodedFrames]) -> None:
    """Decodes the runs as one batch, inside `card.working()`. A run with a refused frame gets an `error`."""
    base, owners = runs[0].address, [run for run in runs for _ in run.frames]
    frames = [frame for run in runs for frame in run.frames]
    offsets = [run.address - base + index * run.frame_bytes for run in runs for index in range(len(run.frames))]
    buffer, totals, refusals = jpeg_decoder.read_frames(frames, offsets, card.keep(PinnedBlocks).array)
    verdicts = iter(jpeg_decoder.run_kernels(card, buffer, totals, base) if totals.plans else ())
    for run, refusal in zip(owners, refusals, strict=True):
        if reason := jpeg_decoder.REFUSALS[refusal] or jpeg_decoder.VERDICTS[next(verdicts)]:
            run.error = run.error or error_for(reason)


@dataclass(eq=False, slots=True)
class _Waiter:
    """A camera's thread, which sleeps until its run is decoded or it is the first in line."""

    run: CodedFrames
    asleep: threading.Lock = field(default_factory=threading.Lock)
    is_served: bool = False


class SharedBatches:
    """A batch costs a dozen launches however small it is, so the first camera in line decodes the others' frames too.

    The more cameras came last time, the longer the first waits. A lone camera never waits. Get it with `card.keep`.
    """

    def __init__(self, card: Card) -> None:
        self._card, self._lock, self._next_at = card, threading.Lock(), 0.0
        self._line: deque[_Waiter] = deque()

    def decode(self, run: CodedFrames) -> None:
        own = _Waiter(run)
        with self._lock:
            if self._line:
                own.asleep.acquire()
            self._line.append(own)
        own.asleep.acquire()
        if own.is_served:
            return
        batch = self._gathered()
        try:
            with self._card.working():
                decode(self._card, [waiter.run for waiter in batch])
        except BaseException as error:
            for waiter in batch[1:]:
                waiter.run.error = CardFailure.of(str(error) or type(error).__name__)
            raise
        finally:
            with self._lock:
                for _ in batch:
                    self._line.popleft().is_served = True
                woken = [*itertools.islice(self._line, 1), *batch[1:]]
            for waiter in woken:
                waiter.asleep.release()

    def _gathered(self) -> list[_Waiter]:
        if (early_seconds := self._next_at - time.monotonic()) > 0:
            time.sleep(early_seconds)
        with self._lock:
            sizes = itertools.accumulate(len(waiter.run.frames) * waiter.run.frame_bytes for waiter in self._line)
            batch = list(itertools.islice(self._line, 1 + sum(nbytes < SHARED_BATCH_BYTES for nbytes in sizes)))
            company = len(batch) - 1 if len(batch) == len(self._line) else 0
        self._next_at = time.monotonic() + min(company * PATIENCE_SECONDS, MAX_PATIENCE_SECONDS)
        return batch


class _Video(Structure):
    """Mirrors the `Video` of jpeg.c."""

    _fields_ = tuple((name, c_int) for name in ("layout", "height", "width", "has_had_own_codes"))

    def follow(self, coded: av.Packet) -> None:
        if refusal := _follow(pointer(self), coded.buffer_ptr, coded.size):
            raise error_for(jpeg_decoder.REFUSALS[refusal])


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
                decode(self._card, [run])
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
    decode(card, [run := CodedFrames([file], planes.data_ptr(), planes.nbytes)])
    found = None if run.error else probes.matching_conversion(card, planes, pixels, tags.siting, trial[1])
    return found[1] if found else None
