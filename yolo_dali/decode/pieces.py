"""Numbers a video's packets in display order, and cuts them into pieces that decode on their own."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from yolo_dali.decode.bitstream import Role, Unit
from yolo_dali.decode.demux import Coded
from yolo_dali.decode.sampling import Picker
from yolo_dali.picture import NotExact

UNSHOWN = -1
MAX_REORDER = 17  # H.264 and HEVC hold at most 16 pictures back.
MAX_DELAY = 256
MIN_PIECE_PACKETS = 48  # Shorter pieces do not repay the start of a decoder,
MIN_SKIPPED_PACKETS = 8  # unless cutting saves this many packets.
OUT_OF_ORDER = "the timestamps do not give the order of the frames"


@dataclass(slots=True)
class Packet:
    unit: Unit
    number: int = UNSHOWN
    seconds: float = 0.0
    wanted: bool = False
    settled: bool = True


def numbered(coded: Iterable[Coded], seconds_of: Callable[[int], float], wants: Picker) -> Iterator[Packet]:
    """Yields packets in decode order, each with the number that OpenCV would count for its frame."""
    waiting: deque[Packet] = deque()
    unsettled: list[tuple[int, int, Packet]] = []
    numbers = itertools.count()
    last_pts: int | None = None

    def settle(keep: int) -> Iterator[Packet]:
        nonlocal last_pts
        while len(unsettled) > keep:
            pts, _, packet = heapq.heappop(unsettled)
            if last_pts is not None and pts < last_pts:
                raise NotExact(OUT_OF_ORDER)
            last_pts, packet.number, packet.seconds = pts, next(numbers), seconds_of(pts)
            packet.wanted, packet.settled = wants(packet.number, packet.seconds), True
        while waiting and waiting[0].settled:
            yield waiting.popleft()

    for position, (unit, _, pts, discarded) in enumerate(coded):
        if unit.role is Role.ORPHAN:
            continue
        if unit.role is Role.RESET:
            yield from settle(0)
            last_pts = None  # Joined recordings restart their clock.
        waiting.append(packet := Packet(unit))
        if not discarded and unit.role is not Role.HIDDEN:
            if pts is None or len(waiting) > MAX_DELAY:
                raise NotExact(OUT_OF_ORDER)
            packet.settled = False
            heapq.heappush(unsettled, (pts, position, packet))
        yield from settle(MAX_REORDER)
    yield from settle(0)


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
    # One packet more lets the decoder reveal timestamps that hide a reordering.
    return [] if last is None else piece[: last + 2]
