"""Runs scan.cu, which tells whether a JPEG's compressed data is sound."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_dali.device import kernel
from yolo_dali.device.card import Card

JOB = struct.Struct("3P 13i 4x")
UNDECIDED, SOUND = 0, 1
STRETCH_RECORD_BYTES = 32
STRETCH_BYTES = 256
GUARD = b"\xff\x01" * 2  # Twice, in case the file's last byte pairs up with the first.
FIRST_LAUNCHES, LATER_LAUNCHES, MAX_LOOKS = 12, 48, 12  # In flat areas, stretches join up only one per launch.


class Scan(NamedTuple):
    """A file's compressed data. Offsets count from the start of the file."""

    file: bytes
    start: int
    blocks: int
    luma_blocks_per_mcu: int
    blocks_per_mcu: int
    blocks_per_restart: int
    table_offsets: tuple[int, ...]

    @property
    def stretches(self) -> int:
        return (len(self.file) - self.start) // STRETCH_BYTES + 1


class _ScanJob(NamedTuple):
    scan: Scan
    file_address: int
    stretches_address: int
    verdict_address: int = 0

    @property
    def source(self) -> Path:
        return kernel.SCAN

    @property
    def threads(self) -> int:
        return 1 if self.verdict_address else self.scan.stretches

    @property
    def layers(self) -> int:
        return 1

    def pack(self) -> bytes:
        scan = self.scan
        return JOB.pack(
            self.file_address, self.stretches_address, self.verdict_address,
            scan.start, len(scan.file), STRETCH_BYTES,
            scan.blocks, scan.luma_blocks_per_mcu, scan.blocks_per_mcu, scan.blocks_per_restart,
            *(scan.table_offsets * 3)[:6],
        )  # fmt: skip


def are_sound(card: Card, scans: Sequence[Scan]) -> list[bool]:
    """Use it inside `card.working()`."""
    # A spare record after each scan's lets the kernel look one stretch ahead.
    record_offsets = list(accumulate(((s.stretches + 1) * STRETCH_RECORD_BYTES for s in scans), initial=0))
    file_offsets = list(accumulate((len(scan.file) + len(GUARD) for scan in scans), initial=0))
    staging, verdicts = card.pinned(file_offsets[-1]), card.pinned(4 * len(scans))
    files, records = card.empty(file_offsets[-1]), card.empty(record_offsets[-1])
    view = staging.numpy().data
    for scan, end in zip(scans, file_offsets[1:], strict=True):
        ctypes.memmove(staging.data_ptr() + end - len(GUARD) - len(scan.file), scan.file, len(scan.file))
        view[end - len(GUARD) : end] = GUARD
    walks = [
        _ScanJob(scan, files.data_ptr() + file_offset, records.data_ptr() + record_offset)
        for scan, file_offset, record_offset in zip(scans, file_offsets, record_offsets, strict=False)
    ]
    # The card writes its verdicts straight into pinned memory.
    judgements = [walk._replace(verdict_address=verdicts.data_ptr() + 4 * index) for index, walk in enumerate(walks)]
    lane = card.lane()
    lane.copy(files.data_ptr(), staging.data_ptr(), file_offsets[-1])
    lane.clear(records.data_ptr(), record_offsets[-1])
    for look in range(MAX_LOOKS):
        card.launch(walks, lane.handle, repeats=LATER_LAUNCHES if look else FIRST_LAUNCHES)
        card.launch(judgements, lane.handle)
        lane.wait()
        if UNDECIDED not in (outcomes := verdicts.numpy().view(np.int32).tolist()):
            break
    return [outcome == SOUND for outcome in outcomes]
