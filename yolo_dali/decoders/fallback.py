"""The one fallback policy, for videos, still images and cameras: the GPU first, then FFmpeg, and OpenCV last.

A decoder that cannot give OpenCV's bytes refuses, by raising `NotExact`. Its caller asks `successor` who goes on.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import av

from yolo_dali.decoders.events import Decoder, VideoDecoder
from yolo_dali.decoders.ffmpeg import FfmpegDecoder
from yolo_dali.decoders.mjpeg import MjpegDecoder
from yolo_dali.decoders.nvdec import NvdecDecoder
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.errors import CardFailure, NotExact, Retouched
from yolo_dali.video.demux import codec_of, framed
from yolo_dali.video.packet import Packet

T = TypeVar("T")

FIRST_CHOICE = Decoder("nvdec")  # It stands for whichever of the GPU's decoders suits the input.


class Situation(enum.Enum):
    """What was being read when a decoder refused."""

    STILL_IMAGE = enum.auto()
    KEY_FRAME = enum.auto()  # A video's start, or a live camera. The next decoder has no frames to count.
    MID_FILE = enum.auto()  # The next decoder opens the file again, and skips the frames that the caller has had.
    MID_RECORDING = enum.auto()  # A finite stream, in which only OpenCV is sure to count the frames as before.


def successor(refused: Decoder, refusal: NotExact, situation: Situation, next_frame: int = 0) -> Decoder:
    """Returns the decoder that goes on from `next_frame`, with the reason that users are told."""
    # Where the stream itself is in doubt, only OpenCV shows what YOLOv5 gets.
    is_stream_sound = isinstance(refusal, (CardFailure, Retouched))
    suits_ffmpeg = situation is Situation.KEY_FRAME or (situation is Situation.MID_FILE and is_stream_sound)
    # If a fallback has given no frame either, the first cause is the one that users can act on.
    reason = refused.reason if refused.reason and next_frame == refused.from_frame else str(refusal)
    return Decoder("ffmpeg" if suits_ffmpeg and not refused.is_fallback else "opencv", reason, next_frame)


def attempt(work: Callable[..., T], *arguments: Any) -> T | NotExact:
    """Returns the work's result, or its refusal."""
    try:
        return work(*arguments)
    except NotExact as refusal:
        return type(refusal)(str(refusal))  # A copy holds no stack frames, and so none of their buffers.


class Started(NamedTuple):
    """A decoder that has accepted a stream's first packet."""

    decoder: VideoDecoder
    first: Packet
    rest: Iterator[Packet]
    reason: str  # Why the decoder is not the GPU's, if it is not.


def start(
    route: Decoder,
    placement: Placement,
    stream: av.VideoStream,
    coded: Iterator[av.Packet],
    is_live: bool = False,
    may_change_format: bool = False,
) -> Started:
    """Tries the route's decoder on one packet, which is a key frame."""
    on_gpu = MjpegDecoder if codec_of(stream) == "mjpeg" else NvdecDecoder
    decoder = (FfmpegDecoder if route.is_fallback else on_gpu)(placement, stream, is_live)
    rest = framed(codec_of(stream), coded, decoder.framer(), decoder.pixel_format, may_change_format)
    return Started(decoder, next(rest), rest, route.reason)


def choose(route: Decoder, placement: Placement, stream: av.VideoStream, coded: Iterator[av.Packet]) -> Started:
    """Starts a file with the route's decoder or a successor. Raises `NotExact` if only OpenCV is left."""
    if (key_packet := next((packet for packet in coded if packet.size), None)) is None:
        raise NotExact("it holds no packets")
    while route.name != "opencv":
        outcome = attempt(start, route, placement, stream, itertools.chain([key_packet], coded))
        if isinstance(outcome, Started):
            return outcome
        route = successor(route, outcome, Situation.KEY_FRAME, route.from_frame)
    raise NotExact(route.reason)
