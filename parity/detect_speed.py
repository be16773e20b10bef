"""Times `yolo-dali detect` and `run --replay` against unmodified detect.py: python -m parity.detect_speed [RACE ...]

docs/performance.md has the method. It exits with 1 if any outputs differ.
"""

import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cv2

from parity import yolov5_oracle
from yolo_dali import LoadImages
from yolo_dali.cli import plain_opencv
from yolo_dali.cli.bench.media import FULL_HD, LOOP_FRAMES, Media

SUMMARY = re.compile(r"(\d+) frames and (\d+) boxes in ([\d.]+) s, .* start-up of ([\d.]+) s")
RACES = ("labels", "video", "replay", "swap")
SHORT_FRAMES, LONG_FRAMES = 3 * LOOP_FRAMES, 84 * LOOP_FRAMES
LABELS_ONLY = ("--half", "--nosave", "--save-txt")


class Run(NamedTuple):
    figures: dict
    folder: Path
    findings: list  # What detect.py logs of each frame, without the time.


def run(yolov5, weights, program, source, *flags):
    project = Path(tempfile.mkdtemp(dir=yolov5.scratch))
    flags = ["--weights", weights, "--source", source, "--project", project, "--max-det", 10, *flags]
    start = time.perf_counter()
    command = yolov5.command(*program, *flags)
    with subprocess.Popen(**command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        log = [(time.perf_counter(), line) for line in process.stdout]
    text = "".join(line for _, line in log)
    assert process.returncode == 0, text
    frames = [(at, line.rpartition(",")[0]) for at, line in log if line.startswith("video 1/1")]
    if summary := SUMMARY.search(text):
        count, boxes, seconds, start_up = map(float, summary.groups())
        figures = {"frames/s": count / seconds, "start-up s": start_up, "boxes a frame": boxes / count}
    else:
        figures = {"frames/s": (len(frames) - 1) / (frames[-1][0] - frames[0][0]), "start-up s": frames[0][0] - start}
    return Run(figures, project / "exp", [line for _, line in frames])


def labels(folder):
    return {int(path.stem.rpartition("_")[2]) - 1: path.read_bytes() for path in folder.glob("labels/*")}


def writer_rate(video):
    """OpenCV's writer with nothing else to do, which no program that writes the same bytes can pass."""
    pictures = list(itertools.islice(plain_opencv.frames(str(video)), LOOP_FRAMES // 2))
    writer = cv2.VideoWriter(str(video.with_name("again.mp4")), cv2.VideoWriter.fourcc(*"mp4v"), 30, FULL_HD[::-1])
    start = time.perf_counter()
    for picture in pictures:
        writer.write(picture)
    return len(pictures) / (time.perf_counter() - start)


def races(folder, names):
    yolov5, media = yolov5_oracle.Yolov5(yolov5_oracle.find_root(), folder), Media(folder, 1)
    short, long = (media.long_video(FULL_HD, frames).files[0] for frames in (SHORT_FRAMES, LONG_FRAMES))
    with LoadImages(short, vid_stride=30) as loader:
        weights = yolov5.weights(size="s", tuned_on=[item[1] for item in itertools.islice(loader, 4)])
    timed = functools.cache(functools.partial(run, yolov5, weights))
    script, detect = (yolov5.script("detect"),), ("-m", "yolo_dali", "detect")

    if "labels" in names:
        theirs, ours = timed(script, short, *LABELS_ONLY), timed(detect, long, *LABELS_ONLY)
        loop = labels(theirs.folder)
        expected = {number: data for number in range(LONG_FRAMES) if (data := loop.get(number % LOOP_FRAMES))}
        yield "labels", theirs, ours, bool(expected) and labels(ours.folder) == expected
    if "video" in names:
        theirs, ours = timed(script, short), timed(detect, short)
        written = [side.folder / Path(short).name for side in (theirs, ours)]
        ours.figures["the writer alone"] = writer_rate(written[1])
        yield "video", theirs, ours, written[0].read_bytes() == written[1].read_bytes()
    for name, flags in (("replay", ["--replay"]), ("swap", [])):
        if name in names:
            theirs = timed(script, short, "--nosave")
            ours = timed(("-m", "yolo_dali", "run", *flags, *script), short, "--nosave")
            yield name, theirs, ours, ours.findings == theirs.findings


def main(names):
    if not set(names) <= set(RACES):
        raise SystemExit(f"the races are {', '.join(RACES)}")
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for name, theirs, ours, is_equal in races(Path(folder), names):
            ratio = ours.figures["frames/s"] / theirs.figures["frames/s"]
            figures = {"detect.py": theirs.figures, "ours": ours.figures, "ratio": ratio, "equal": is_equal}
            print(json.dumps({name: figures}), flush=True)
            verdicts.append(is_equal)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or RACES))
