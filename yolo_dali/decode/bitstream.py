"""Reads just enough of each packet to know where decoding can start, and frames it for NVDEC."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from yolo_dali.picture import Damaged, NotExact

START_CODE = b"\0\0\1"

Nal = bytes | memoryview


class Role(enum.Enum):
    ORDINARY = enum.auto()
    RESET = enum.auto()  # Nothing after it refers to anything before it.
    OPEN_ENTRY = enum.auto()  # Only the leading pictures after it do.
    LEADING = enum.auto()  # Decoded after an entry, and shown before it.
    HIDDEN = enum.auto()  # Decoded, but not shown.
    ORPHAN = enum.auto()  # A leading picture whose references the stream does not hold.


ENTRIES = (Role.RESET, Role.OPEN_ENTRY)


class Unit(NamedTuple):
    """One coded picture. An entry brings all the headers it needs, and names its format."""

    data: bytes
    role: Role
    format_signature: bytes = b""

    @property
    def is_entry(self) -> bool:
        return self.role in ENTRIES


class Framer(Protocol):
    def frame(self, packet: memoryview) -> Unit: ...


def framer_for(codec: str, extradata: bytes) -> Framer:
    if codec in ("vp8", "vp9"):
        return Vp8() if codec == "vp8" else Vp9()
    return H264(extradata) if codec == "h264" else Hevc(extradata)


class Vp8:
    def frame(self, packet: memoryview) -> Unit:
        data = bytes(packet)
        if packet[0] & 0b1110:
            raise NotExact("the video uses one of VP8's simplified profiles")
        if not packet[0] & 0b10000:
            return Unit(data, Role.HIDDEN)
        return Unit(data, Role.ORDINARY) if packet[0] & 1 else Unit(data, Role.RESET, data[3:10])


class Vp9:
    def frame(self, packet: memoryview) -> Unit:
        data = bytes(packet)
        if packet[0] >> 4 != 0b1000:
            raise Damaged("a VP9 frame header is broken")
        repeats_a_frame, predicted, shown = (packet[0] & bit for bit in (8, 4, 2))
        holds_several = packet[-1] >> 5 == 0b110
        if not (repeats_a_frame or shown or holds_several):
            return Unit(data, Role.HIDDEN)
        if repeats_a_frame or predicted:
            return Unit(data, Role.ORDINARY)
        return Unit(data, Role.RESET, data[1:9])


class _NalFramer:
    """H.264 and HEVC. It remembers the parameter sets in force, and repeats them at each entry."""

    header_bytes: int
    sequence_types: tuple[int, ...]
    picture_set_type: int

    def __init__(self, extradata: bytes) -> None:
        self._parameter_sets: dict[tuple[int, int], bytes] = {}
        self._signature = self._entry_signature = b""
        self._length_bytes = 0
        try:
            self._remember(list(self._configure(extradata)) if extradata[:1] == b"\1" else self._split(extradata))
        except IndexError:
            raise Damaged("the codec's configuration record is cut short") from None

    def frame(self, packet: memoryview) -> Unit:
        nals = list(filter(self._in_base_layer, self._split(packet)))
        role = self._role(self._remember(nals))
        if role in ENTRIES:
            self._entry_signature = self._signature
            headers = [nal for _, nal in sorted(self._parameter_sets.items())]
            return Unit(START_CODE.join([b"", *headers, *nals]), role, self._signature)
        if self._entry_signature and self._signature != self._entry_signature:
            raise NotExact("the stream's parameters change between key frames")
        return Unit(START_CODE.join([b"", *nals]), role)

    def _split(self, packet: Nal) -> list[Nal]:
        if not self._length_bytes:
            return [nal for nal in bytes(packet).split(START_CODE)[1:] if len(nal) >= self.header_bytes]
        nals: list[Nal] = []
        at = 0
        while at + self._length_bytes <= len(packet):
            start = at + self._length_bytes
            at = start + int.from_bytes(packet[at:start], "big")
            if not start + self.header_bytes <= at <= len(packet):
                raise Damaged("a packet's lengths do not add up")
            nals.append(packet[start:at])
        return nals

    def _remember(self, nals: list[Nal]) -> list[int]:
        """Keeps the parameter sets, and returns every unit's type."""
        sets, types = self._parameter_sets, []
        for nal in nals:
            types.append(kind := self._type(nal))
            if kind in self.sequence_types:
                sets[kind, 0] = bytes(nal).rstrip(b"\0")
                self._signature = b"".join(sets.get((other, 0), b"") for other in self.sequence_types)
            elif kind == self.picture_set_type:
                sets[kind, _exp_golomb(bytes(nal[self.header_bytes :]))] = bytes(nal)
        return types

    def _configure(self, record: bytes) -> Iterator[bytes]:
        raise NotImplementedError

    def _type(self, nal: Nal) -> int:
        raise NotImplementedError

    def _role(self, types: list[int]) -> Role:
        raise NotImplementedError

    def _in_base_layer(self, nal: Nal) -> bool:
        return True


class H264(_NalFramer):
    """Only an IDR picture is an entry: a recovery point does not promise an exact picture."""

    header_bytes, sequence_types, picture_set_type = 1, (7,), 8
    SLICE, IDR_SLICE = 1, 5

    def _configure(self, record: bytes) -> Iterator[bytes]:
        self._length_bytes = (record[4] & 3) + 1
        sequence_sets, at = _sized_items(record, 6, record[5] & 31)
        yield from sequence_sets
        yield from _sized_items(record, at + 1, record[at])[0]

    def _type(self, nal: Nal) -> int:
        return nal[0] & 31

    def _role(self, types: list[int]) -> Role:
        if (self.SLICE in types) == (self.IDR_SLICE in types):
            raise NotExact("a packet does not hold exactly one picture")
        return Role.RESET if self.IDR_SLICE in types else Role.ORDINARY


class Hevc(_NalFramer):
    header_bytes, sequence_types, picture_set_type = 2, (32, 33), 34
    RADL, RASL, BLA, IDR, CRA, END_OF_SEQUENCE = (6, 7), (8, 9), (16, 17, 18), (19, 20), 21, 36
    _entries = 0
    _sequence_ended = False

    def _configure(self, record: bytes) -> Iterator[bytes]:
        self._length_bytes = (record[21] & 3) + 1
        at = 23
        for _ in range(record[22]):
            nals, at = _sized_items(record, at + 3, int.from_bytes(record[at + 1 : at + 3], "big"))
            yield from filter(self._in_base_layer, nals)

    def _type(self, nal: Nal) -> int:
        return nal[0] >> 1 & 63

    def _in_base_layer(self, nal: Nal) -> bool:
        return not (nal[0] & 1 or nal[1] >> 3)

    def _role(self, types: list[int]) -> Role:
        pictures = {kind for kind in types if kind < 32}
        if len(pictures) != 1:
            raise NotExact("a packet does not hold exactly one picture")
        kind = pictures.pop()
        if kind in self.BLA or (kind == self.CRA and self._sequence_ended):
            raise NotExact("the video is spliced at an open GOP")
        self._sequence_ended = self.END_OF_SEQUENCE in types
        if kind in self.IDR or kind == self.CRA:
            self._entries += 1
            return Role.OPEN_ENTRY if kind == self.CRA else Role.RESET
        if kind in self.RASL and self._entries == 1:
            return Role.ORPHAN
        return Role.LEADING if kind in self.RADL + self.RASL else Role.ORDINARY


def _sized_items(record: bytes, at: int, count: int) -> tuple[list[bytes], int]:
    """Reads items that each follow a 16-bit length. Returns them, and where they end."""
    items = []
    for _ in range(count):
        end = at + 2 + (record[at] << 8 | record[at + 1])
        items.append(record[at + 2 : end])
        at = end
    return items, at


def _exp_golomb(data: bytes) -> int:
    """The number at the start of the data, for numbers below 511."""
    bits = int.from_bytes(data[:3].ljust(3, b"\0"), "big")
    zeros = min(24 - bits.bit_length(), 8)
    return (bits >> (23 - 2 * zeros)) - 1
