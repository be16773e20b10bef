"""Numbers a video's packets in display order, and cuts them into pieces that decode on their own."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from yolo_dali.render.pictures import NotExact
from yolo_dali.video.bitstream import Role, Unit
from yolo_dali.video.demux import Coded
from yolo_dali.video.file import VideoFile
from yolo_dali.video.interleaving import MAX_HELD_FRAMES

UNSHOWN = -1
MAX_DELAY = 256
MIN_PIECE_PACKETS = 48  # Shorter pieces do not repay the start of a decoder,
MIN_SKIPPED_PACKETS = 8  # unless cutting saves this many packets.


@dataclass(slots=True)
class Packet:
    """`stamp_ms` is what OpenCV would report as the frame's position, where that is sure."""

    unit: Unit
    number: int = UNSHOWN
    seconds: float = 0.0
    stamp_ms: float | None = None
    wanted: bool = False
    settled: bool = True


def numbered(coded: Iterable[Coded], video: VideoFile) -> Iterator[Packet]:
    """Yields packets in decode order, each with the number that OpenCV would count for its frame.

    A number is settled once FFmpeg must have handed that frame out, so that nothing later in the file can change it.
    """
    waiting: deque[Packet] = deque()
    unsettled: list[tuple[int, Packet, Coded]] = []
    decode_times: deque[int | None] = deque()
    numbers, clock, wants = itertools.count(), video.clock(), video.sampling.picker()

    def settle() -> None:
        _, packet, item = heapq.heappop(unsettled)
        decode_time = decode_times[item.reorder_depth] if item.reorder_depth < len(decode_times) else None
        decode_times.popleft()
        packet.settled = True
        if item.discarded:
            return
        # For want of a display time, OpenCV reports that of the packet which pushes the frame out.
        ticks = decode_time if item.pts is None else item.pts
        if item.pts is None and item.reorder_depth and video.codec == "hevc" and video.start_ticks is not None:
            raise NotExact("the video has B-frames without timestamps")
        stamp = 0.0 if ticks is None else (ticks - (video.start_ticks or 0)) * video.tick_seconds
        packet.number, packet.seconds = next(numbers), clock.seconds_of(stamp)
        packet.wanted = wants(packet.number, packet.seconds)
        video.starts_below_zero |= (ticks or 0) < 0
        # Up to 4.12, OpenCV takes a display time of 0 for none.
        if video.has_plain_stamps and (item.pts or item.pts == decode_time or not item.reorder_depth):
            packet.stamp_ms = stamp * 1000

    for item in coded:
        if item.unit.role is Role.ORPHAN:
            continue
        waiting.append(packet := Packet(item.unit))
        if len(waiting) > MAX_DELAY:
            raise NotExact("a frame is shown long after it is decoded")
        if item.unit.role is not Role.HIDDEN:
            packet.settled = False
            heapq.heappush(unsettled, (item.unit.order, packet, item))
            decode_times.append(item.dts)
        if len(unsettled) > MAX_HELD_FRAMES:
            settle()
        while waiting and waiting[0].settled:
            yield waiting.popleft()
    while unsettled:
        settle()
    yield from waiting


def pieces(packets: Iterable[Packet]) -> Iterator[Iterator[Packet]]:
    """Each piece must be used up before the next is asked for."""
    for _, group in itertools.groupby(_with_piece_index(packets), key=lambda pair: pair[0]):
        yield (packet for _, packet in group)


def _with_piece_index(packets: Iterable[Packet]) -> Iterator[tuple[int, Packet]]:
    index = length = unwanted = 0
    entry: Packet | None = None
    entry_was_shared, signature = False, b""
    for packet in packets:
        if entry and packet.unit.role is Role.LEADING:
            # Leading pictures refer to both sides of the cut, so the earlier piece decodes the entry too.
            if not entry_was_shared:
                yield index, Packet(entry.unit)
                entry_was_shared = True
            yield index, packet
            continue
        if entry:
            index += 1
            yield index, entry
            entry, entry_was_shared = None, False
        # New parameters may need a new decoder, which cannot start within a piece.
        signature = signature or packet.unit.format_signature
        is_due = length >= MIN_PIECE_PACKETS or unwanted >= MIN_SKIPPED_PACKETS
        if packet.unit.is_entry and (is_due or packet.unit.format_signature != signature):
            entry, length, signature = packet, 0, packet.unit.format_signature
        else:
            yield index, packet
        length += 1
        unwanted = 0 if packet.wanted else unwanted + 1
    if entry:
        yield index + 1, entry


def trimmed(piece: list[Packet]) -> list[Packet]:
    """Drops the packets that no wanted frame needs."""
    last = max((position for position, packet in enumerate(piece) if packet.wanted), default=None)
    return [] if last is None else piece[: last + 1]
