"""Runs scan.cu, which tells whether a JPEG's compressed data is sound."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_dali.gpu import kernel
from yolo_dali.gpu.card import Card
from yolo_dali.picture import Pixels

JOB = struct.Struct("2P 12i")
STRETCH = np.dtype(
    [
        ("start", "u8"), ("stop", "u8"),
        ("blocks", "i4"), ("blocks_before_restart", "i4"), ("has_restart", "i4"), ("is_broken", "i4"),
    ]
)  # fmt: skip
STRETCH_BYTES = 512
LAUNCHES_PER_LOOK = 6
MAX_LOOKS = 40  # Flat areas repeat their codes, and there the stretches join up only one per launch.


class Scan(NamedTuple):
    """A file's compressed data. Offsets count from the start of the file; `end` is that of the end marker."""

    file: bytes
    start: int
    end: int
    blocks: int
    luma_blocks_per_mcu: int
    blocks_per_mcu: int
    blocks_per_restart: int
    table_offsets: tuple[int, ...]

    @property
    def stretches(self) -> int:
        return (self.end - self.start) // STRETCH_BYTES + 1


class _ScanJob(NamedTuple):
    scan: Scan
    file_address: int
    stretches_address: int

    @property
    def source(self) -> Path:
        return kernel.SCAN

    @property
    def threads(self) -> int:
        return self.scan.stretches

    def pack(self) -> bytes:
        scan = self.scan
        return JOB.pack(
            self.file_address, self.stretches_address, scan.start, scan.end, STRETCH_BYTES,
            scan.luma_blocks_per_mcu, scan.blocks_per_mcu, scan.blocks_per_restart, *(scan.table_offsets * 3)[:6],
        )  # fmt: skip


def are_sound(card: Card, scans: Sequence[Scan]) -> list[bool]:
    """Use it inside `card.working()`."""
    edges = np.cumsum([0, *(scan.stretches for scan in scans)])
    stretches = np.zeros(edges[-1], STRETCH)
    upload = np.frombuffer(b"".join([stretches.tobytes(), *(scan.file for scan in scans)]), np.uint8)
    buffer, lane = card.empty(upload.size), card.lane()
    file_addresses = buffer.data_ptr() + np.cumsum([stretches.nbytes, *(len(scan.file) for scan in scans)])
    stretch_addresses = buffer.data_ptr() + edges * STRETCH.itemsize
    jobs = list(map(_ScanJob, scans, file_addresses.tolist(), stretch_addresses.tolist()))
    walks = np.split(stretches, edges[1:-1])
    try:
        lane.copy(buffer.data_ptr(), upload.ctypes.data, upload.size)
        for _ in range(MAX_LOOKS):
            card.launch(jobs, lane.handle, repeats=LAUNCHES_PER_LOOK)
            lane.wait()  # A copy to ordinary memory would spin until the launches are done.
            lane.copy(stretches.ctypes.data, buffer.data_ptr(), stretches.nbytes)
            lane.wait()
            if all(joined := [(walk["start"][1:] == walk["stop"][:-1]).all() for walk in walks]):
                break
    finally:
        lane.close()
    return [bool(joins and _is_sound(scan, walk)) for joins, scan, walk in zip(joined, scans, walks, strict=True)]


def _is_sound(scan: Scan, walk: Pixels) -> bool:
    totals = walk["blocks"].cumsum()
    at_restarts = (totals - walk["blocks"] + walk["blocks_before_restart"])[walk["has_restart"] != 0]
    return totals[-1] == scan.blocks and not walk["is_broken"].any() and not (at_restarts % scan.blocks_per_restart).any()
