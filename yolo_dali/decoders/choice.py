"""Finds the first decoder that gives OpenCV's bytes for a stream."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import av

from yolo_dali.decoders.base import VideoDecoder
from yolo_dali.decoders.ffmpeg import FfmpegDecoder
from yolo_dali.decoders.mjpeg import MjpegDecoder
from yolo_dali.decoders.nvdec import NvdecDecoder
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.demux import codec_of, framed
from yolo_dali.video.packet import Packet

Candidate = Callable[[Placement, av.VideoStream, bool], VideoDecoder]


class Chosen(NamedTuple):
    """`passed_over` says why it is not the card, if it is not."""

    decoder: VideoDecoder
    first: Packet
    rest: Iterator[Packet]
    passed_over: str


def candidates(codec: str) -> list[Candidate]:
    """The card's decoder comes first."""
    return [MjpegDecoder if codec == "mjpeg" else NvdecDecoder, FfmpegDecoder]


def choose(
    among: Sequence[Candidate], placement: Placement, stream: av.VideoStream, coded: Iterator[av.Packet],
    is_live: bool = False, may_change_format: bool = False,
) -> Chosen:  # fmt: skip
    """It takes one packet. If all refuse, it raises the first refusal, which says why it is not the card."""
    refusals: list[NotExact] = []
    if (key_packet := next((packet for packet in coded if packet.size), None)) is None:
        raise NotExact("it holds no packets")
    for candidate in among:
        try:
            decoder, packets = candidate(placement, stream, is_live), itertools.chain([key_packet], coded)
            rest = framed(codec_of(stream), packets, decoder.framer(), decoder.pixel_format, may_change_format)
            return Chosen(decoder, next(rest), rest, str(refusals[0]) if refusals else "")
        except NotExact as refusal:
            refusals.append(type(refusal)(str(refusal)))
    raise refusals[0]
