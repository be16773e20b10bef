"""Tells whether a video file is cut off, from the sizes that its container declares.

Frame counts and durations prove nothing: intact files often overstate them.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from typing import BinaryIO

MAX_ELEMENTS = 100_000
MATROSKA_PARENTS = (0x18538067, 0x1F43B675)  # A segment and a cluster, whose sizes a live muxer leaves open.
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
MPEG_PACK = b"\0\0\1\xba"
TAIL_BYTES = 2**17


def is_cut_off(path: str, container_name: str) -> bool:
    """A file that ends exactly between two parts, or whose container declares no sizes, looks whole."""
    test = TESTS.get(container_name.partition(",")[0])
    try:
        with open(path, "rb") as file:
            return test is not None and test(file, os.fstat(file.fileno()).st_size)
    except (OSError, struct.error, IndexError):
        return True


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, offset)


def _overruns(next_offset: Callable[[int], int | None], size: int, offset: int = 0) -> bool:
    """Steps from one element to the next. None means that what follows is not the container's."""
    for _ in range(MAX_ELEMENTS):
        if offset >= size or (following := next_offset(offset)) is None:
            break
        offset = following
    return offset > size


def _mp4(file: BinaryIO, size: int) -> bool:
    def next_box(offset: int) -> int | None:
        length, name, long_length = struct.unpack(">I4sQ", _read(file, offset, 16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        is_trailer = offset + length > size and name not in (b"mdat", b"moof", b"moov")
        return None if length < 8 or is_trailer else offset + length

    return _overruns(next_box, size)


def _avi(file: BinaryIO, size: int) -> bool:
    def next_part(offset: int) -> int | None:
        name, length = struct.unpack("<4sI", _read(file, offset, 8).ljust(8, b"\0"))
        return offset + 8 + length if name == b"RIFF" and length != 2**32 - 1 else None

    return _overruns(next_part, size)


def _matroska(file: BinaryIO, size: int) -> bool:
    def next_element(offset: int) -> int | None:
        header = _read(file, offset, 12)
        if (name_bytes := 9 - header[0].bit_length()) > 4:
            return None
        header_bytes = name_bytes + (length_bytes := 9 - header[name_bytes].bit_length())
        unknown = (1 << 7 * length_bytes) - 1
        name, length = int.from_bytes(header[:name_bytes]), int.from_bytes(header[name_bytes:header_bytes]) & unknown
        if name in MATROSKA_PARENTS and length == unknown:
            return offset + header_bytes
        end = offset + header_bytes + length
        return None if name == MATROSKA_PARENTS[0] and end <= size else end

    return _overruns(next_element, size)


def _flv(file: BinaryIO, size: int) -> bool:
    """Each tag is followed by its length."""
    length = int.from_bytes(_read(file, size - 4, 4))
    return length > size - 4 or bool(length and int.from_bytes(_read(file, size - 3 - length, 3)) + 11 != length)


def _asf(file: BinaryIO, size: int) -> bool:
    _, found, properties = _read(file, 0, TAIL_BYTES).partition(ASF_FILE_PROPERTIES)
    declared, flags = struct.unpack_from("<24xQ40xI", properties) if found else (0, 0)
    is_broadcast = flags & 1
    return declared > size and not is_broadcast


def _program_stream(file: BinaryIO, size: int) -> bool:
    tail = _read(file, max(size - TAIL_BYTES, 0), TAIL_BYTES)

    def next_packet(offset: int) -> int | None:
        if tail.startswith(MPEG_PACK, offset):
            is_mpeg2 = tail[offset + 4] >> 6
            return offset + (14 + (tail[offset + 13] & 7) if is_mpeg2 else 12)
        has_length = tail.startswith(b"\0\0\1", offset) and tail[offset + 3] > MPEG_PACK[3]
        return offset + 6 + int.from_bytes(tail[offset + 4 : offset + 6]) if has_length else None

    return MPEG_PACK in tail and _overruns(next_packet, len(tail), tail.rindex(MPEG_PACK))


def _transport_stream(file: BinaryIO, size: int) -> bool:
    return all(size % packet_bytes for packet_bytes in (188, 192, 204))


TESTS = {
    "mov": _mp4, "avi": _avi, "matroska": _matroska, "flv": _flv, "asf": _asf,
    "mpeg": _program_stream, "mpegts": _transport_stream,
}  # fmt: skip
