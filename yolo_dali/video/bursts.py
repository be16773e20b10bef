"""Reads a file's packets in bursts, ahead of the work on them.

PyAV hands the interpreter lock over five times for each packet. Beside busy decoders, waiting to get it
back takes most of a reader's time, so a long file's reads get a thread of their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import av

from yolo_dali.render.pictures import Damaged, NotExact
from yolo_dali.threads import Crew
from yolo_dali.video.file import VideoFile
from yolo_dali.video.interleaving import video_packets

FIRST_BURST_PACKETS, MAX_BURST_PACKETS = 16, 256
PACKETS_WORTH_A_THREAD = 128


class _Burst(NamedTuple):
    packets: list[av.Packet]
    refusal: NotExact | None = None


def read_packets(video: VideoFile, crew: Crew, max_burst_bytes: int) -> Iterator[av.Packet]:
    """Yields all that comes before any damage. It holds two bursts at most."""
    unread = video_packets(video.container)

    def read(count: int) -> _Burst:
        packets, nbytes = [], 0
        with video.reading:
            try:
                for packet in itertools.islice(unread, count if video.stream else 0):
                    packets.append(packet)
                    if (nbytes := nbytes + packet.size) > max_burst_bytes:
                        break
            except (av.FFmpegError, IndexError):  # PyAV raises IndexError for a stream that appears late.
                return _Burst(packets, Damaged("the container cannot be read on"))
            except NotExact as refusal:
                return _Burst(packets, refusal)
        return _Burst(packets)

    def read_huddled(count: int) -> _Burst:
        crew.cores.huddle()
        return read(count)

    burst = read(FIRST_BURST_PACKETS)
    while burst.packets and not burst.refusal:
        crew.check()
        count = min(2 * len(burst.packets), MAX_BURST_PACKETS)
        following = crew.spawn(read_huddled, count) if len(burst.packets) >= PACKETS_WORTH_A_THREAD else None
        yield from burst.packets
        burst = following() if following else read(count)
    yield from burst.packets
    if burst.refusal:
        raise burst.refusal
