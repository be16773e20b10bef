"""Reads one connection with NVDEC."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator

import av

from yolo_dali.decode.bitstream import Role
from yolo_dali.decode.demux import Coded, codec_of, coded_pictures, in_one_format, video_limits
from yolo_dali.gpu.card import Card
from yolo_dali.gpu.engines import DAMAGE_REPORTED_FOR, VideoDecoder
from yolo_dali.live.feed import NO_KEY_FRAME, Feed
from yolo_dali.picture import Damaged, NotExact, Picture


def play_with_nvdec(feed: Feed, card: Card, container: av.container.InputContainer) -> None:
    """Returns when the packets stop. Raises one of `CARD_FAILURES` if OpenCV has to take over."""
    stream = container.streams.video[0]
    video_limits(card, codec := codec_of(stream))
    if codec not in DAMAGE_REPORTED_FOR:
        raise NotExact(f"NVDEC cannot tell a half-received {codec} frame from a whole one")
    packets = feed.crew.until_stopped(container.demux(stream))
    with card.working():
        decoder = card.video_decoder(live=True)
        try:
            if feed.slot.is_finite:
                _play(feed, decoder, stream, in_one_format(coded_pictures(card, stream, packets)))
                return
            # A broken connection flushes out a half-received packet, so each waits for the next to vouch for it.
            packets = (packet for packet, following in itertools.pairwise(packets) if following.size)
            give_up_at = time.monotonic() + feed.timeout_seconds
            while key_packet := _next_key_packet(packets, give_up_at):
                frames_before = feed.frames
                coded = coded_pictures(card, stream, itertools.chain([key_packet], packets))
                try:
                    _play(feed, decoder, stream, coded)
                except NotExact as refusal:
                    # After damage, the slot keeps its last good frame until the next key frame.
                    if feed.frames > frames_before:
                        give_up_at = time.monotonic() + feed.timeout_seconds
                    elif not isinstance(refusal, Damaged) or time.monotonic() > give_up_at:
                        raise
        finally:
            decoder.close()


def _next_key_packet(packets: Iterator[av.Packet], give_up_at: float) -> av.Packet | None:
    for packet in packets:
        if packet.is_keyframe:
            return packet
        if time.monotonic() > give_up_at:
            raise ConnectionError(NO_KEY_FRAME)
    return None


def _play(feed: Feed, decoder: VideoDecoder, stream: av.VideoStream, coded: Iterable[Coded]) -> None:
    current, signature = None, b""
    for unit, pixels, pts, discarded in coded:
        if unit.role is Role.ORPHAN:
            continue
        # New parameters may need a new hardware session, which cannot start within a run.
        if pixels != current or (unit.role is Role.RESET and unit.format_signature != signature):
            if current:
                _deliver(feed, decoder.finish())
            current, signature = pixels, unit.format_signature
            decoder.begin(codec_of(stream), pixels)
        if pts is not None and stream.time_base:
            feed.pace(float(pts * stream.time_base))
        _deliver(feed, decoder.feed(unit.data, number=0, wanted=not discarded))
    if current and feed.slot.is_finite:
        _deliver(feed, decoder.finish())


def _deliver(feed: Feed, ready: list[tuple[int, Picture | None]]) -> None:
    for _, picture in ready:
        if picture:
            feed.slot.put(picture, time.monotonic(), feed.next_is_due())
