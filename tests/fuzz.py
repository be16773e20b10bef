"""Reads 500 truncated or byte-flipped files, within a time and memory cap: python -m tests.fuzz [cpu]"""

import collections
import faulthandler
import logging
import logging.handlers
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from harness import corpus, emulator
from yolo_dali import LoadImages

FILES, MAX_SECONDS, MAX_GROWTH_BYTES = 500, 240, 3 * 2**30
VIDEOS = {
    "a.mp4": "h264", "b.mkv": "h264", "c.ts": "h264", "d.mov": "hevc", "e.mkv": "vp9", "f.mkv": "vp8",
    "g.avi": "mpeg4", "h.mpg": "mpeg2video",
}  # fmt: skip
IMAGES = ("i.jpg", "j.jpg", "k.png", "l.webp", "m.tif", "n.bmp")


def damaged_files(folder, seed=0):
    settings = {"count": 24, "options": {"g": "8"}, "muxing": {"movflags": "faststart"}}
    sources = [corpus.video(folder / name, codec=codec, **settings) for name, codec in VIDEOS.items()]
    sources += [corpus.image(folder / name) for name in IMAGES]
    rng = np.random.default_rng(seed)
    for index in range(FILES):
        source = sources[index % len(sources)]
        data = np.fromfile(source, np.uint8)
        kind = ("cut", "flipped", "header")[index // len(sources) % 3]
        if kind == "cut":
            data = data[: rng.integers(len(data))]
        else:
            places = rng.integers(len(data) if kind == "flipped" else 700, size=rng.integers(1, 6))
            data[places] ^= rng.integers(1, 256, len(places), dtype=np.uint8)
        data.tofile(path := folder / f"{index:03}-{kind}-{source.name}")
        yield str(path)


def cap_memory():
    """An address-space limit would stop CUDA from starting, so this watches what is resident."""
    process = psutil.Process()
    limit = process.memory_info().rss + MAX_GROWTH_BYTES
    while process.memory_info().rss < limit:
        time.sleep(0.02)
    print("the memory cap was passed", flush=True)
    os._exit(1)


def main(device=None):
    faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
    if device is None:
        emulator.install()
    messages = logging.handlers.BufferingHandler(10**6)
    logging.getLogger("yolo_dali").addHandler(messages)
    with tempfile.TemporaryDirectory() as folder:
        paths = list(damaged_files(Path(folder)))
        threading.Thread(target=cap_memory, daemon=True).start()
        with LoadImages(paths, 64, device=device, on_error="skip") as loader:
            frames = collections.Counter(item[0] for item in loader)
    warned = {path for record in messages.buffer if record.name == "yolo_dali" for path in record.args[:1]}
    silent = [path for path in paths if not frames[path] and not (path in warned and path in loader.skipped)]
    decoders = collections.Counter(used.name for path, used in loader.decoders.items() if frames[path])
    print(f"{len(paths)} files: read by {dict(decoders)}, {len(loader.skipped)} skipped, {len(warned)} warned of")
    print("skipped in silence:", silent)
    return bool(silent)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
