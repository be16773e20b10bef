"""Times `yolo-dali detect` and `run --replay` against unmodified detect.py: python -m parity.detect_speed [SCALE]

docs/performance.md has the method. It exits with 1 if any outputs differ.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from parity import yolov5_oracle
from yolo_dali import LoadImages
from yolo_dali.cli.bench.media import FULL_HD, LOOP_FRAMES, Media

SUMMARY = re.compile(r"(\d+) frames and (\d+) boxes in ([\d.]+) s, .* start-up of ([\d.]+) s")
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


def races(folder, scale):
    yolov5, media = yolov5_oracle.Yolov5(yolov5_oracle.find_root(), folder), Media(folder, scale)
    footage = [media.long_video(FULL_HD, frames) for frames in (360, 10_080)]
    short, long = (each.files[0] for each in footage)
    with LoadImages(short, vid_stride=30) as loader:
        weights = yolov5.weights(size="s", tuned_on=[item[1] for item in itertools.islice(loader, 4)])
    script, detect = [yolov5.script("detect")], ["-m", "yolo_dali", "detect"]

    theirs, ours = run(yolov5, weights, script, short, *LABELS_ONLY), run(yolov5, weights, detect, long, *LABELS_ONLY)
    loop, frames = labels(theirs.folder), range(len(footage[1].made_of) * LOOP_FRAMES)
    expected = {number: data for number in frames if (data := loop.get(number % LOOP_FRAMES))}
    yield "labels", theirs, ours, bool(expected) and labels(ours.folder) == expected

    theirs, ours = run(yolov5, weights, script, short), run(yolov5, weights, detect, short)
    yield "video", theirs, ours, len({(side.folder / Path(short).name).read_bytes() for side in (theirs, ours)}) == 1

    theirs = run(yolov5, weights, script, short, "--nosave")
    for name, flags in (("run --replay", ["--replay"]), ("run", [])):
        ours = run(yolov5, weights, ["-m", "yolo_dali", "run", *flags, *script], short, "--nosave")
        yield name, theirs, ours, ours.findings == theirs.findings


def main(scale=1.0):
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for name, theirs, ours, is_equal in races(Path(folder), float(scale)):
            ratio = ours.figures["frames/s"] / theirs.figures["frames/s"]
            figures = {"detect.py": theirs.figures, "ours": ours.figures, "ratio": ratio, "equal": is_equal}
            print(json.dumps({name: figures}), flush=True)
            verdicts.append(is_equal)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
