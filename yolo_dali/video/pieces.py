"""Cuts a video's packets into pieces that decode on their own."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from yolo_dali.video.packet import Packet, Role

MIN_PIECE_PACKETS = 48  # Shorter pieces do not repay the start of a parser,
MIN_SKIPPED_PACKETS = 8  # unless cutting saves this many packets.


class Stretch(NamedTuple):
    """A piece, or a part of one that is too large to hold. Its `wanted` frames have the places from `first_place`."""

    packets: list[Packet]
    first_place: int
    wanted: int
    ends_piece: bool

    def trimmed(self) -> Self:
        """Drops the packets after the last wanted frame's. That is safe only for a whole piece."""
        end = len(self.packets)
        while end and not self.packets[end - 1].position:
            end -= 1
        return self._replace(packets=self.packets[:end])


def cut(packets: Iterable[Packet], min_packets: int, max_bytes: int) -> Iterator[Stretch]:
    held: list[Packet] = []
    entry: Packet | None = None  # Starts the next piece, once its leading pictures have passed.
    first_place = nbytes = length = unwanted = 0
    entry_was_shared, video_format = False, None

    def stretch(ends_piece: bool) -> Stretch:
        nonlocal held, first_place, nbytes
        made = Stretch(held, first_place, sum(packet.place >= 0 for packet in held), ends_piece)
        held, first_place, nbytes = [], first_place + made.wanted, 0
        return made

    for packet in packets:
        if entry:
            if packet.role is Role.LEADING:
                # Leading pictures refer to both sides of the cut, so the earlier piece decodes the entry too.
                held += [packet] if entry_was_shared else [Packet(entry.data, entry.role, entry.order), packet]
                entry_was_shared = True
                continue
            yield stretch(ends_piece=True)
            held.append(entry)
            entry, entry_was_shared = None, False
        # New parameters may need a new decoder, which cannot start within a piece.
        video_format = video_format or packet.format
        if packet.signature and (
            length >= min_packets or unwanted >= MIN_SKIPPED_PACKETS or packet.format is not video_format
        ):
            entry, length, video_format = packet, 0, packet.format
        else:
            held.append(packet)
            if (nbytes := nbytes + len(packet.data)) > max_bytes:
                yield stretch(ends_piece=False)
        length += 1
        unwanted = 0 if packet.position else unwanted + 1
    yield stretch(ends_piece=True)
    if entry:
        held.append(entry)
        yield stretch(ends_piece=True)
