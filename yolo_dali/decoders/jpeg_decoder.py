"""Decodes a batch of JPEG files: the core's jpeg.c reads their headers, and jpeg.cu does the rest on the GPU."""

import bisect
import contextlib
import ctypes
import functools
import itertools
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import cv2
import numpy as np

from yolo_dali.decoders.events import Decoded
from yolo_dali.device import kernel
from yolo_dali.device.card import Card
from yolo_dali.render.draw import draws_the_same
from yolo_dali.render.pictures import Layout, Orientation, Pictures, PixelFormat
from yolo_dali.runtime import core
from yolo_dali.runtime.errors import NotExact

NOT_JPEG = "JPEG is the only kind of still image that the GPU decodes"
DAMAGE = (
    "the JPEG's headers are damaged or irregular",
    "the JPEG is cut off or damaged",
    "the JPEG has a marker out of place",
)
# These are in the order of `JpegRefusal` in jpeg.h.
REFUSALS = (
    "",
    "the file cannot be read",
    NOT_JPEG,
    "the JPEG is over 128 MiB, or has too many pixels",
    "the JPEG is progressive",
    "the JPEG is lossless, arithmetic-coded or not 8-bit",
    "the JPEG is not grey, or YCbCr in 4:4:4, 4:2:2, 4:4:0 or 4:2:0",
    "the JPEG stores its components in separate scans",
    "the JPEG leaves out a table",
    *DAMAGE,
    "the MJPEG is not 4:2:2 or 4:2:0",
    "the width or height is odd",
    "the MJPEG is made of fields",
    "the MJPEG has EXIF, or a comment or a marker on which FFmpeg acts",
)
REPORT_FIELDS = 6
A_PATH, ALL_SAMPLES = -1, 2**62
PLAN_BYTES = 2**14  # No frame's plan is nearly this large.
MARKER_FILE = cv2.imencode(".jpg", Orientation.marker())[1]

_read = core.function(
    "jpeg_read", None, c_void_p, c_void_p, c_int, c_bool, c_void_p, c_size_t, c_int64, c_void_p, c_void_p, waits=True
)
_place = core.function("jpeg_place", None, c_void_p, c_void_p, c_void_p)
ARGUMENT = struct.Struct("5P q")
WALK_BYTES, SUMS_BYTES, BLOCK_BYTES, GROUP_STRETCHES = 48, 16, 128, 64
DAMAGED = "the JPEG's compressed data is damaged"
TOO_STRONG = "the JPEG has coefficients so large that libjpeg's variants may disagree"
VERDICTS = ("", DAMAGED, "too much of the JPEG can only be decoded in sequence", TOO_STRONG)
ROUNDS = 6  # After these, few stretches of a photo are left to join one after another.
MISMATCH = "this OpenCV's libjpeg gives other pixels than the GPU kernel"
SAMPLING_FACTORS = (0x111111, 0x211111, 0x121111, 0x221111)


class Totals(ctypes.Structure):
    """Mirrors the `Batch` of jpeg.c."""

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            "files", "plans", "plans_at", "used_bytes", "needed_bytes",
            "walks", "groups", "blocks", "samples", "most_stretches", "most_blocks",
        )
    )  # fmt: skip


class Staged(NamedTuple):
    """A batch, ready to upload. `files` has the format of each file with a plan, and the reason for a refusal."""

    buffer: np.ndarray
    totals: Totals
    files: list[tuple[PixelFormat | None, str]]


def read(
    files: Sequence[str | bytes], allocate: Callable[[int], np.ndarray], capacity: int, enough_samples: int
) -> Staged:
    """Reads the first of these paths or contents, and more until there are enough samples or `capacity` is full."""
    texts, totals = (c_char_p * len(files))(*map(os.fsencode, files)), Totals(needed_bytes=capacity)
    sizes = np.array([A_PATH if isinstance(file, str) else len(file) for file in files], np.int64)
    reports = np.empty((len(files), REPORT_FIELDS), np.int32)
    while not totals.files:
        buffer = allocate(totals.needed_bytes)
        _read(
            texts, sizes.ctypes.data, len(files), False, buffer.ctypes.data, buffer.size, max(enough_samples, 1),
            reports.ctypes.data, ctypes.byref(totals),
        )  # fmt: skip
    return Staged(buffer, totals, [_outcome(buffer, *report) for report in reports[: totals.files].tolist()])


def read_frames(
    frames: Sequence[bytes], offsets: Sequence[int], allocate: Callable[[int], np.ndarray]
) -> tuple[np.ndarray, Totals, list[int]]:
    """Reads MJPEG frames whose planes are to lie at `offsets`. The returned list has an index in REFUSALS for each."""
    count, totals, sizes = len(frames), Totals(), array("q", map(len, frames))
    texts, reports = (c_char_p * count)(*frames), (c_int * (count * REPORT_FIELDS))()
    capacity = sum(sizes) * 9 // 8 + count * PLAN_BYTES  # Only very short restart intervals need more.
    while totals.files < count:
        buffer, capacity = allocate(capacity), 2 * capacity
        address = buffer.ctypes.data
        _read(
            texts, sizes.buffer_info()[0], count, True, address, buffer.size, ALL_SAMPLES, reports, ctypes.byref(totals)
        )
    refusals = reports[::REPORT_FIELDS]
    place(buffer, totals, [offset for offset, refusal in zip(offsets, refusals, strict=True) if not refusal])
    return buffer, totals, refusals


def _outcome(
    buffer: np.ndarray, refusal: int, layout: int, height: int, width: int, exif_at: int, exif_size: int
) -> tuple[PixelFormat | None, str]:
    if refusal:
        return None, REFUSALS[refusal]
    orientation = _orientation(buffer[exif_at : exif_at + exif_size]) if exif_size else Orientation.UPRIGHT
    pixels = _format(layout, height, width, orientation or Orientation.UPRIGHT)
    return pixels, "OpenCV refuses the JPEG's EXIF" if orientation is None else ""


@functools.lru_cache(maxsize=4096)
def _format(layout: int, height: int, width: int, orientation: Orientation) -> PixelFormat:
    return PixelFormat(Layout(layout), (height, width), orientation)


def _orientation(segments: np.ndarray) -> Orientation | None:
    """Finds out how OpenCV turns a picture with this EXIF, which may be odd or broken, by trying a tiny one."""
    file = np.concatenate([MARKER_FILE[:2], segments, MARKER_FILE[2:]])
    with contextlib.suppress(cv2.error):
        if (shown := cv2.imdecode(file, cv2.IMREAD_COLOR)) is not None:
            return Orientation.of_marker(shown)
    return None


def decode(card: Card, staged: Staged, first_file: int = 0, in_order: bool = True) -> list[Decoded | NotExact]:
    """Returns a refusal for each refused file, and runs of the others, in the order of their first files.

    In order, a run has neighbours of one format. Otherwise it has all the files of a format up to the next refusal.
    """
    if not staged.totals.plans:
        return [NotExact(reason) for _, reason in staged.files]
    alike: dict[PixelFormat, list[int]] = defaultdict(list)
    for file, (pixels, _) in enumerate(staged.files, first_file):
        if pixels:
            alike[pixels].append(file)
    offsets, end = dict[int, int](), 0
    for pixels, files in alike.items():  # The planes of one format lie back to back, so that a run needs no copy.
        offsets |= zip(files, range(end, end := end + len(files) * pixels.nbytes, pixels.nbytes), strict=True)
    place(staged.buffer, staged.totals, [offsets[file] for file in sorted(offsets)])
    with card.working():
        samples = card.empty(staged.totals.samples)
        verdicts = iter(run_kernels(card, staged.buffer, staged.totals, samples.data_ptr()))
    reasons = ((pixels and VERDICTS[next(verdicts)]) or reason for pixels, reason in staged.files)
    refusals = {file: NotExact(reason) for file, reason in enumerate(reasons, first_file) if reason}
    outcomes: dict[int, Decoded | NotExact] = dict(refusals)
    for pixels, files in alike.items():
        for run in _runs([file for file in files if file not in refusals], list(refusals), in_order):
            planes = samples.as_strided((len(run), pixels.nbytes), (pixels.nbytes, 1), offsets[run[0]])
            outcomes[run[0]] = Decoded.still(Pictures(pixels, planes), run)
    return [outcomes[file] for file in sorted(outcomes)]


def _runs(files: list[int], refused: list[int], in_order: bool) -> list[list[int]]:
    gaps = itertools.count()
    runs = itertools.groupby(files, lambda file: file - next(gaps) if in_order else bisect.bisect(refused, file))
    return [list(run) for _, run in runs]


def place(buffer: np.ndarray, totals: Totals, offsets: Sequence[int]) -> None:
    """Has each plan's planes written at its offset."""
    _place(buffer.ctypes.data, ctypes.byref(totals), (c_int64 * len(offsets))(*offsets))


def run_kernels(card: Card, buffer: np.ndarray, totals: Totals, samples_address: int) -> list[int]:
    """Writes the planes, and returns an index in VERDICTS for each plan. Call it inside `card.working()`."""
    sizes = (totals.used_bytes, WALK_BYTES * totals.walks, SUMS_BYTES * totals.groups, BLOCK_BYTES * totals.blocks)
    stretches, verdicts = totals.most_stretches, buffer[: 4 * totals.plans].view(np.int32)
    steps = (
        ("guess", stretches),
        *[("join_neighbours", stretches)] * ROUNDS,
        ("join_groups", -(-stretches // GROUP_STRETCHES)),
        ("join_file", 1),
        ("write_coefficients", stretches),
        ("write_samples", totals.most_blocks),
    )
    stream, buffers = card.thread_stream(), [card.empty(nbytes) for nbytes in sizes]
    uploaded, _, _, coefficients = buffers
    argument = ARGUMENT.pack(*(each.data_ptr() for each in buffers), samples_address, totals.plans_at)
    try:
        stream.copy(uploaded.data_ptr(), buffer.ctypes.data, uploaded.nbytes)
        stream.clear(coefficients.data_ptr(), coefficients.nbytes)
        launches = (kernel.Launch(kernel.JPEG, name, argument, threads, totals.plans) for name, threads in steps)
        card.launch(launches, stream.handle)
        stream.copy(verdicts.ctypes.data, uploaded.data_ptr(), verdicts.nbytes)
    finally:
        stream.wait()
    return verdicts.tolist()


def require_exact_jpeg(card: Card) -> None:
    """Raises `NotExact` unless the kernels decode as this OpenCV does. Call it through `card.keep`."""
    noise = np.random.default_rng(0).integers(0, 256, (67, 83, 3), dtype=np.uint8)
    files = [cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1] for factor in SAMPLING_FACTORS]
    for file in (*files, cv2.imencode(".jpg", noise[..., 0])[1]):
        staged = read([file.tobytes()], lambda nbytes: np.empty(nbytes, np.uint8), 0, 0)
        (run,), expected = decode(card, staged), cv2.imdecode(file, cv2.IMREAD_COLOR)
        pictures = run.pictures if isinstance(run, Decoded) else None
        if not pictures or expected is None or not draws_the_same(card, pictures.planes, pictures.format, expected):
            raise NotExact(MISMATCH)
