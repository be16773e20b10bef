"""Decodes a run of packets with NVDEC."""

from __future__ import annotations

import time
from collections.abc import Iterable

import av

from yolo_dali.device.card import Card
from yolo_dali.device.engines import DAMAGE_REPORTED_FOR, VideoDecoder
from yolo_dali.live.feed import Feed
from yolo_dali.render.pictures import NotExact, Picture
from yolo_dali.video.bitstream import Role
from yolo_dali.video.demux import Coded, codec_of, coded_pictures, in_one_format, video_limits


def play_with_nvdec(feed: Feed, card: Card, stream: av.VideoStream, packets: Iterable[av.Packet]) -> None:
    """The packets start at a key frame. Raises one of `CARD_FAILURES` where the card has to stop."""
    video_limits(card, codec := codec_of(stream))
    if codec not in DAMAGE_REPORTED_FOR:
        raise NotExact(f"NVDEC cannot tell a half-received {codec} frame from a whole one")
    coded = coded_pictures(card, stream, packets)
    with card.working():
        decoder = card.video_decoder(live=True)
        try:
            _play(feed, decoder, codec, in_one_format(coded) if feed.slot.is_finite else coded)
        finally:
            decoder.close()


def _play(feed: Feed, decoder: VideoDecoder, codec: str, coded: Iterable[Coded]) -> None:
    current, signature = None, b""
    for item in coded:
        unit = item.unit
        if unit.role is Role.ORPHAN:
            continue
        # New parameters may need a new hardware session, which cannot start within a run.
        if item.pixels != current or (unit.role is Role.RESET and unit.format_signature != signature):
            if current:
                _deliver(feed, decoder.finish())
            current, signature = item.pixels, unit.format_signature
            decoder.begin(codec, current)
        _deliver(feed, decoder.feed(unit.data, number=0, wanted=not item.discarded))
    if current and feed.slot.is_finite:
        _deliver(feed, decoder.finish())


def _deliver(feed: Feed, ready: list[tuple[int, Picture | None]]) -> None:
    for _, picture in ready:
        if picture and not feed.next_was_played():
            feed.put(picture, time.monotonic(), feed.next_is_due())
