"""Compare your own files with plain OpenCV, frame by frame. Exits with 1 on a difference."""

from __future__ import annotations

import argparse
import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from yolo_dali import LoadImages
from yolo_dali.cli import difference, plain_opencv
from yolo_dali.cli.table import print_table
from yolo_dali.loaders.base import fallback_log
from yolo_dali.render.pictures import Pixels


@dataclass
class Verdict:
    file: str
    decoder: str = "none"
    reason: str = ""
    frames: int = 0
    opencv_frames: int = 0
    differing_bytes: int = 0
    first_difference: str = ""
    picture: str = ""

    @property
    def matches(self) -> bool:
        return not self.differing_bytes and self.frames == self.opencv_frames


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, a pattern or a .txt list")
    parser.add_argument("--img-size", type=int, default=640)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--out", type=Path, default=Path("yolo-dali-check"), help="the folder for difference pictures")


def execute(options: argparse.Namespace) -> int:
    fallback_log.setLevel(logging.ERROR)  # The table gives the reasons.
    with LoadImages(options.source, options.img_size, device=options.device) as listing:
        files, device = listing.files, listing.device
    verdicts = []
    with tqdm(total=len(files), unit="file", leave=False) as progress:

        def show(frames: int) -> None:
            progress.set_postfix_str(f"frame {frames}", refresh=frames % 30 == 0)

        for index, file in enumerate(files):
            picture = options.out / f"{index}-{Path(file).stem[:100]}.png"
            verdicts.append(compare_file(file, options.img_size, options.device, picture, show))
            progress.update()

    proved = sum(verdict.matches and verdict.decoder in ("nvdec", "nvjpeg") for verdict in verdicts)
    matches = all(verdict.matches for verdict in verdicts)
    if options.json:
        summary = {"device": str(device), "matches": matches, "files_proved_on_gpu": proved}
        print(json.dumps({**summary, "files": list(map(asdict, verdicts))}, indent=2))
    else:
        _print(verdicts, proved)
    if not any(verdict.frames or verdict.opencv_frames for verdict in verdicts):
        raise ValueError("none of the files can be read, so nothing was compared")
    return 0 if matches else 1


def compare_file(
    file: str, img_size: int, device: str | None, picture: Path, on_frame: Callable[[int], None] = lambda _: None
) -> Verdict:
    verdict = Verdict(file)

    def compare(name: str, actual: Pixels, expected: Pixels) -> None:
        count = difference.differing_bytes(actual, expected)
        if count and not verdict.differing_bytes:
            verdict.first_difference = f"frame {verdict.frames}, {name}: {difference.describe(actual, expected)}"
            verdict.picture = str(difference.write_picture(picture, actual, expected))
        verdict.differing_bytes += count

    with LoadImages(file, img_size, device=device, on_error="skip") as loader:
        items = iter(loader)
        first = list(itertools.islice(items, 1))
        # A file that we refuse, such as one past the pixel limit, is not handed to OpenCV either.
        expected = plain_opencv.frames(file) if not loader.skipped else ()
        for item, image in itertools.zip_longest(itertools.chain(first, items), expected):
            if item is not None and image is not None:
                compare("im0", item[2], image)
                compare("im", item[1], plain_opencv.model_input(image, img_size))
            verdict.frames += item is not None
            verdict.opencv_frames += image is not None
            on_frame(verdict.frames)
    if loader.skipped:
        (verdict.reason,) = loader.skipped.values()
    else:
        (decoder,) = loader.decoders.values()
        verdict.decoder, verdict.reason = decoder.name, decoder.reason
    return verdict


def _print(verdicts: list[Verdict], proved: int) -> None:
    rows: list[tuple[object, ...]] = [("file", "decoder", "frames", "differing bytes", "note")]
    for v in verdicts:
        frames = v.frames if v.frames == v.opencv_frames else f"{v.frames}, but OpenCV gives {v.opencv_frames}"
        note = f"{v.first_difference}; see {v.picture}" if v.picture else v.reason
        rows.append((v.file, v.decoder, frames, v.differing_bytes, note))
    print_table(rows)
    both_opencv = sum(verdict.decoder == "opencv" for verdict in verdicts)
    print(f"\n{sum(not v.matches for v in verdicts)} of {len(verdicts)} files differ. {proved} match on the GPU.")
    if both_opencv:
        print(f"For {both_opencv} of them both sides were OpenCV, so nothing was proved about the GPU there.")
