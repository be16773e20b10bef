"""Compares our folder of results with detect.py's."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from yolo_dali.cli.comparison import differing_bytes
from yolo_dali.cli.samples import BT709

OURS_ALONE = {"record.jsonl"}
PSNR_STEP = 7  # It shares no factor with the loop or any usual distance of key frames, so it meets every kind of frame.


class Comparison(NamedTuple):
    files: int
    compared_bytes: int
    differing_bytes: int
    failure: str | None


def compare(ours: Path, theirs: Path, twins: Mapping[str, str]) -> Comparison:
    """`twins` maps our stems to theirs. A file that one side lacks differs in all its bytes, and so does a video of
    another length. Videos have other encoders, so their bytes are not compared.
    """
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for name, path in _files(theirs).items():
        by_stem[path.stem].append(Path(name))
    expected = {str(name.with_stem(stem)): theirs / name for stem, twin in twins.items() for name in by_stem[twin]}
    actual = {name: path for name, path in _files(ours).items() if name not in OURS_ALONE}
    read_twin = functools.cache(Path.read_bytes)

    differing = {name: actual[name].stat().st_size or 1 for name in actual.keys() - expected.keys()}
    compared = 0
    for name, twin in expected.items():
        if twin.suffix == ".mp4":
            is_equal = name in actual and frame_count(actual[name]) == frame_count(twin)
            count = 0 if is_equal else twin.stat().st_size
        else:
            compared += len(read_twin(twin))
            count = _differing(actual[name].read_bytes() if name in actual else b"", read_twin(twin))
        if count:
            differing[name] = count

    failure = None
    if differing:
        failure = f"{len(differing)} of the files differ, first {min(differing)}"
    elif not any(twin.suffix == ".txt" for twin in expected.values()):
        failure = "detect.py found no boxes, so there are no labels to compare"
    return Comparison(len(expected), compared, sum(differing.values()), failure)


def psnr(video: Path, drawn_loop: Sequence[Path]) -> tuple[float, float]:
    """In dB, over frames from the whole video: of BGR, where the boxes' thin coloured lines weigh most, and of luma."""
    errors = []
    with av.open(video, "r") as container:
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        for index, frame in enumerate(container.decode(stream)):
            if index % PSNR_STEP == 0:
                # Some releases of PyAV pass over the tag unless the two spaces are named and differ.
                spaces = ("ITU709", "ITU601") if frame.colorspace == BT709 else ("ITU601", "ITU709")
                shown = frame.to_ndarray(format="bgr24", src_colorspace=spaces[0], dst_colorspace=spaces[1])
                drawn = cv2.imread(str(drawn_loop[index % len(drawn_loop)]))
                assert drawn is not None
                greys = [cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY) for picture in (shown, drawn)]
                errors.append([cv2.norm(a, b, cv2.NORM_L2SQR) / b.size for a, b in ((shown, drawn), greys)])
    colour, luma = (10 * math.log10(255**2 / max(error, 1e-10)) for error in np.mean(errors, axis=0))
    return colour, luma


def _files(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def _differing(actual: bytes, expected: bytes) -> int:
    if actual == expected:
        return 0
    return differing_bytes(np.frombuffer(actual, np.uint8), np.frombuffer(expected, np.uint8))


def frame_count(video: Path) -> int:
    try:
        with av.open(video, "r") as container:
            return sum(packet.size > 0 for packet in container.demux(video=0))
    except (av.FFmpegError, IndexError):
        return 0
