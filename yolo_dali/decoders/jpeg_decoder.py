"""Runs jpeg.cu, and checks that it gives this OpenCV's pixels."""

from __future__ import annotations

import itertools
import struct

import cv2
import numpy as np

from yolo_dali.decoders import jpeg_files
from yolo_dali.device import kernel
from yolo_dali.device.card import Card
from yolo_dali.render.draw import draws_the_same
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.errors import NotExact

ARGUMENT = struct.Struct("5P q")
WALK_BYTES, SUMS_BYTES, BLOCK_BYTES, GROUP_STRETCHES = 48, 16, 128, 64
DAMAGED = "the JPEG's compressed data is damaged"
TOO_STRONG = "the JPEG has coefficients so large that libjpeg's variants may disagree"
VERDICTS = ("", DAMAGED, "too much of the JPEG can only be decoded in sequence", TOO_STRONG)
ROUNDS = 6  # After these, few stretches of a photo are left to join one after another.
MISMATCH = "this OpenCV's libjpeg gives other pixels than the GPU kernel"
SAMPLING_FACTORS = (0x111111, 0x211111, 0x121111, 0x221111)


def require_exact_jpeg(card: Card) -> None:
    if not card.keep(_matches_opencv):
        raise NotExact(MISMATCH)


def decode(card: Card, staged: jpeg_files.Staged) -> list[Pictures | NotExact]:
    """Returns a run for each series of alike files, and a refusal for each refused file, in the files' order."""
    if not staged.totals.plans:
        return [NotExact(reason) for _, reason in staged.files]
    with card.working():
        samples = card.empty(staged.totals.samples)
        verdicts, start = iter(run_kernels(card, staged.buffer, staged.totals, samples.data_ptr())), 0
    judged = ((pixels, (pixels and VERDICTS[next(verdicts)]) or reason) for pixels, reason in staged.files)
    outcomes: list[Pictures | NotExact] = []
    for (pixels, reason), alike in itertools.groupby(judged):
        count, nbytes = len(list(alike)), pixels.nbytes if pixels else 0
        if pixels and not reason:
            outcomes.append(Pictures(pixels, samples.as_strided((count, nbytes), (nbytes, 1), start)))
        else:
            outcomes += [NotExact(reason)] * count
        start += count * nbytes
    return outcomes


def run_kernels(card: Card, buffer: np.ndarray, totals: jpeg_files.Totals, samples_address: int) -> list[int]:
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


def _matches_opencv(card: Card) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (67, 83, 3), dtype=np.uint8)
    files = [cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1] for factor in SAMPLING_FACTORS]
    for file in (*files, cv2.imencode(".jpg", noise[..., 0])[1]):
        staged = jpeg_files.read([file.tobytes()], lambda nbytes: np.empty(nbytes, np.uint8), 0, 0)
        (picture,), expected = decode(card, staged), cv2.imdecode(file, cv2.IMREAD_COLOR)
        if isinstance(picture, NotExact) or expected is None:
            return False
        if not draws_the_same(card, picture.planes, picture.format, expected):
            return False
    return True
