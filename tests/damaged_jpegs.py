"""Damaged JPEGs must equal OpenCV's, or fail as they do there: python -m tests.damaged_jpegs [COUNT]

They go through a loader, and then one at a time in buffers with no room to spare, so that a sanitizer sees any slip.
"""

import collections
import logging
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from harness import corpus, emulator, jpegs
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages
from yolo_dali.decoders import jpeg_decoder
from yolo_dali.render.draw import draw
from yolo_dali.runtime.errors import NotExact

SOURCES, MAX_PIXELS = 120, 10**6


def intact(rng):
    size_hw, content = tuple(rng.integers(1, 130, 2).tolist()), rng.choice(["photo", *jpegs.CONTENTS])
    settings = int(rng.integers(5, 101)), int(rng.choice([0, 0, 1, 4])), rng.random() < 0.5
    data = jpegs.Kind(size_hw, rng.choice(jpegs.LAYOUTS), content, *settings).encoded()
    exif = b"\xff\xe1\0\x22" + corpus.exif(6) if rng.random() < 0.2 else b""
    return data[:2] + exif + data[2:]


def damaged(whole, rng):
    data, scan = bytearray(whole), whole.index(b"\xff\xda")
    for _ in range(rng.choice([1, 1, 1, 2, 6])):
        starts = [whole.index(marker) for marker in (b"\xff\xc0", b"\xff\xc4", b"\xff\xdb")]
        low, high = rng.choice(
            [(0, scan), (scan, len(whole)), (scan, len(whole)), *((at, at + 24) for at in (*starts, scan))]
        )
        at, length = int(rng.integers(low, high)), int(rng.choice([1, 1, 2, 40, 400]))
        old = data[at : at + 1]
        replaced, new = [
            (1, bytes(byte ^ 1 << int(rng.integers(8)) for byte in old)),
            (1, bytes(byte ^ 1 << int(rng.integers(8)) for byte in old)),
            (1, rng.bytes(1)),
            (length, rng.bytes(length)),
            (length, bytes(length)),
            (length, b"\xff\0" * length),
            (length, b""),
            (0, whole[at : at + length]),
            (0, bytes([0xFF, rng.integers(0xC0, 0xE2)])),
            (len(data), whole[-2:] * int(rng.integers(2))),
        ][rng.integers(10)]
        data[at : at + replaced] = new
    return bytes(data)


def is_small(data):
    """A header that claims a huge picture only makes OpenCV slow."""
    sizes = (data[at + 5 : at + 9] for at in range(len(data)) if data[at : at + 2] in (b"\xff\xc0", b"\xff\xc1"))
    return all(int.from_bytes(size[:2]) * int.from_bytes(size[2:]) < MAX_PIXELS for size in sizes)


def write_files(folder, count):
    rng = np.random.default_rng(0)
    sources, paths = [intact(rng) for _ in range(min(count, SOURCES))], []
    while len(paths) < count:
        whole = sources[len(paths) % len(sources)]
        if (data := damaged(whole, rng)) != whole and is_small(data):
            paths.append(folder / f"{len(paths):05}.jpg")
            paths[-1].write_bytes(data)
    return list(map(str, paths))


def main(count="5000"):
    card = emulator.install()
    with tempfile.TemporaryDirectory() as folder:
        paths = write_files(Path(folder), int(count))
        with LoadImages(paths, 32, on_error="skip") as loader:
            for path, _, original, *_ in loader:
                assert_same_bytes(original, cv2.imread(path))
        assert [path for path in loader.skipped if cv2.imread(path) is not None] == []
        assert len(loader.decoders) + len(loader.skipped) == len(paths)

        launched = 0
        for path in paths:
            staged = jpeg_decoder.read([path], lambda nbytes: np.empty(nbytes, np.uint8), 0, 0)
            (run,), launched = jpeg_decoder.decode(card, staged), launched + staged.totals.plans
            assert isinstance(run, NotExact) == (path in loader.skipped or loader.decoders[path].name == "opencv")
            if not isinstance(run, NotExact):
                assert_same_bytes(draw(card, run.pictures.planes, run.pictures.format), cv2.imread(path))
    routes = collections.Counter(used.reason or "decoded on the card" for used in loader.decoders.values())
    print(f"{len(paths)} files on {card.name}: {launched} reached the kernels, {len(loader.skipped)} are unreadable")
    for route, files in routes.most_common():
        print(f"{files:6} {route}")


if __name__ == "__main__":
    logging.getLogger("yolo_dali").setLevel(logging.ERROR)
    main(*sys.argv[1:])
