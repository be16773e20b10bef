"""Times docs/examples/detect_batches.py against unmodified detect.py: python -m parity.detect_speed

Neither saves its boxes, and neither is timed while it loads and warms up the model. detect.py's time runs from its
first frame's log line to its last; ours includes starting and closing the loader. Ours also runs on 1080p
JPEGs, whose decoding shares the card's cores with the model.
"""

import itertools
import json
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from parity import yolov5_oracle
from yolo_dali import LoadImages
from yolo_dali.cli.bench.media import FULL_HD, Media

REPEATS = 3


def detect_py_rate(yolov5, weights, video):
    arguments = ["--weights", weights, "--source", video, "--nosave", "--half", "--project", "runs"]
    command = yolov5.command(yolov5.script("detect"), *arguments)
    with subprocess.Popen(**command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        log = [(time.perf_counter(), line) for line in process.stdout]
    assert process.returncode == 0, "".join(line for _, line in log)
    times = [at for at, line in log if line.startswith("video 1/1")]
    return (len(times) - 1) / (times[-1] - times[0])


def batched_run(example, model, video):
    """Returns frames per second, and boxes per frame."""
    start, frames, boxes = time.perf_counter(), 0, 0
    for batch, rows in example["detections"](model, video):
        frames, boxes = frames + len(batch), boxes + len(rows)
    return frames / (time.perf_counter() - start), boxes / frames


def main():
    if not torch.cuda.is_available() or not (root := yolov5_oracle.find_root()):
        raise SystemExit("this needs a GPU and YOLOv5: see docs/testing.md")
    with tempfile.TemporaryDirectory() as folder:
        yolov5, media = yolov5_oracle.Yolov5(root, Path(folder)), Media(Path(folder), 1)
        short, long = (media.long_video(FULL_HD, frames).files[0] for frames in (480, 12_000))
        with LoadImages(short, vid_stride=30) as loader:
            weights = yolov5.weights(size="s", tuned_on=[item[1] for item in itertools.islice(loader, 4)])
        theirs = detect_py_rate(yolov5, weights, short)
        example = runpy.run_path(str(yolov5_oracle.REPOSITORY / "docs/examples/detect_batches.py"))
        model = example["Model"](weights)
        batched_run(example, model, short)
        rates, boxes = zip(*(batched_run(example, model, long) for _ in range(REPEATS)), strict=True)
        photos = media.photos(6000).files
        on_jpegs = [batched_run(example, model, photos)[0] for _ in range(REPEATS)]
    ours = statistics.median(rates)
    print(
        json.dumps(
            {
                "detect.py": theirs,
                "batches": rates,
                "ratio": ours / theirs,
                "boxes per frame": boxes[0],
                "on JPEGs": on_jpegs,
            }
        )
    )


if __name__ == "__main__":
    main()
