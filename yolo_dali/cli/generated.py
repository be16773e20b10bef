"""The files of `check --generated`: many aspect ratios, in formats that all take the GPU path."""

from pathlib import Path
from typing import Any

from yolo_dali.cli import samples

RATE, FRAMES, GOP = 8, 24, "8"
BT709 = {"colorspace": samples.BT709, "color_primaries": samples.BT709, "color_trc": samples.BT709}
# Sizes are (height, width). Most scale by an uneven ratio, which shows slips that 720p and 1080p hide.
VIDEOS: list[tuple[tuple[int, int], str, str, dict[str, Any]]] = [
    ((1080, 1920), "h264", "mp4", {"tags": BT709}),
    ((480, 854), "h264", "mkv", {}),
    ((576, 704), "h264", "ts", {}),
    ((854, 480), "h264", "mp4", {}),
    ((360, 486), "h264", "mov", {"matrix": (90, False)}),
    ((162, 1442), "h264", "mp4", {}),
    ((500, 500), "hevc", "mp4", {}),
    ((306, 714), "hevc", "mkv", {"tags": BT709}),
    ((700, 234), "vp9", "mkv", {}),
]
# Each photo has a size, a chroma sampling and an EXIF orientation.
PHOTOS = [
    ((1080, 1920), "420", 1), ((1512, 2016), "420", 6), ((427, 640), "420", 1), ((640, 427), "444", 1),
    ((640, 640), "422", 1), ((333, 333), "420", 3), ((97, 131), "444", 8), ((201, 2403), "420", 1),
    ((1999, 151), "422", 1), ((721, 1283), "grey", 1), ((1350, 1080), "420", 2), ((375, 1242), "420", 1),
]  # fmt: skip


def write(folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for seed, ((height, width), chroma, orientation) in enumerate(PHOTOS):
        path, is_grey = folder / f"{width}x{height}-{chroma}-exif{orientation}.jpg", chroma == "grey"
        samples.write_photo(path, (height, width), () if is_grey else samples.sampling(chroma), seed, is_grey)
        files.append(samples.with_app1(path, samples.exif(orientation)))
    for seed, ((height, width), codec, suffix, settings) in enumerate(VIDEOS):
        path = folder / f"{width}x{height}-{codec}{'-turned' * ('matrix' in settings)}.{suffix}"
        options = {"g": GOP, **({"x265-params": "log-level=none"} if codec == "hevc" else {})}
        frames = samples.scene((height, width), FRAMES, seed)
        files.append(samples.write_video(path, frames, codec, RATE, options=options, **settings))
    return list(map(str, files))
