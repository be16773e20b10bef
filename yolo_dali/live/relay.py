"""Hands a connection's packets to OpenCV through a pipe, so that the camera sees one client."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
import weakref
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import cast

import av

from yolo_dali.live.connection import Connection
from yolo_dali.live.feed import Feed
from yolo_dali.live.opencv_feed import DECODER_THREADS, open_stream, retrieved
from yolo_dali.runtime.errors import Damaged
from yolo_dali.video.tags import ColourTags, decode_alone, padded_packet

# NUT takes almost any codec, and writes each packet at once. These options make it carry new codec parameters too.
NUT_OPTIONS = {"flush_packets": "1", "write_index": "0", "syncpoints": "timestamped", "strict": "experimental"}
# These say nothing about a picture that its packets do not.
BARE_FORMATS = ("rtsp", "sdp", "rtp", "mpegts", "mpjpeg")
PROBE_BYTES = 5_000_000  # FFmpeg's `probesize`.
TICK, NEVER_TICKS = Fraction(1, 25), 1 << 40

_write_ends: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def can_relay(stream: av.VideoStream, key_packet: av.Packet) -> bool:
    """Not if the container itself trims, turns or colours the picture: NUT would lose that."""
    context = stream.codec_context
    if not context or any(entry.is_discard for entry in stream.index_entries):
        return False
    with av.open(io.BytesIO(), "w", "nut") as nut:
        if context.codec.canonical_name not in nut.supported_codecs:
            return False
    if stream.container.format.name in BARE_FORMATS:
        return True
    bare = cast(av.VideoCodecContext, av.CodecContext.create(context.name, "r"))
    bare.extradata, bare.width, bare.height, bare.thread_count = context.extradata, context.width, context.height, 1
    try:
        frames = [decode_alone(stream, key_packet), *bare.decode(padded_packet(bytes(key_packet))), *bare.decode(None)]
    except Damaged:  # A recovery point shows nothing on its own.
        return True
    except av.FFmpegError:
        return False
    return len(frames) > 1 and len({(ColourTags.of("", frame), frame.rotation) for frame in frames}) == 1


def play_relayed(feed: Feed, connection: Connection, key_packet: av.Packet, rest: Iterable[av.Packet]) -> None:
    """Plays the packets out, and raises what ended them."""
    stream, good_frames = connection.stream, math.inf
    if not stream.codec_context.width:  # The key frame came too late for FFmpeg's first look.
        with contextlib.suppress(Damaged):
            decode_alone(stream, key_packet)
    frames_within_decoder = stream.codec_context.reorder_depth + DECODER_THREADS - 1

    def packets() -> Iterator[av.Packet]:
        nonlocal good_frames
        sent = 0
        try:
            for packet in itertools.chain([key_packet], rest):
                yield packet
                sent += 1
        except Exception:
            # What the decoder flushes out at an outage is stale, and may have gaps.
            good_frames = sent - frames_within_decoder
            raise

    reading, writing = os.pipe()
    with io.FileIO(reading) as read_end, io.FileIO(writing, "w") as write_end:
        _write_ends.add(write_end)
        outcome = feed.group.spawn(_write, write_end, stream, packets())
        try:
            with open_stream(feed.group, f"/dev/fd/{reading}", timeout_seconds=0) as capture:
                grabbed = 0
                while capture.grab():
                    feed.group.check()
                    grabbed += 1
                    if grabbed <= good_frames and not feed.next_was_played():
                        feed.put(*retrieved(feed, capture))
        finally:
            has_finished = write_end.closed
            connection.abandon()
            while read_end.read(1 << 16):  # Frees the writer, and waits for it.
                pass
    feed.group.check()
    if not has_finished:
        raise ConnectionError("OpenCV cannot decode it")
    outcome.result()


def _write(pipe: io.FileIO, source: av.VideoStream, packets: Iterable[av.Packet]) -> None:
    with pipe, av.open(pipe, "w", "nut", container_options=NUT_OPTIONS) as nut:
        video = nut.add_stream_from_template(source, opaque=True)
        video.codec_context.width, video.codec_context.height = source.codec_context.width, source.codec_context.height
        sound = nut.add_stream("pcm_u8", 8000, layout="mono")
        # OpenCV opens one video at a time, and would study this one for a second or more, unless it has its fill of
        # something else first. The muxer holds video back until it has later sound, so it gets some that is never due.
        nut.mux(_stamped(av.Packet(bytes(PROBE_BYTES)), sound, 0))
        nut.mux(_stamped(av.Packet(bytes(1)), sound, NEVER_TICKS))
        for count, packet in enumerate(packets, 1):  # A camera's own timestamps may be missing, or run backwards.
            nut.mux(_stamped(packet, video, count))


def _stamped(packet: av.Packet, stream: av.stream.Stream, ticks: int) -> av.Packet:
    packet.stream, packet.time_base = stream, TICK
    packet.pts, packet.dts, packet.duration = ticks, ticks, 1
    return packet


def _close_write_ends() -> None:
    """A forked child's copy would keep the reader from ever seeing the end."""
    for end in _write_ends:
        end.close()


os.register_at_fork(after_in_child=_close_write_ends)
