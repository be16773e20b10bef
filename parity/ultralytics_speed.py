"""Times Ultralytics' `predict` with our predictor and without: python -m parity.ultralytics_speed

YOLO11n runs on 1080p H.264. Results come a batch at a time, so each rate is that of the frames after the first batch,
from the first frame to the last. The start-up is the wait for the first frame, on a card that is already warm.
Ultralytics' own loader gets a shorter video, which is how ours begins, and all its frames are compared.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from parity import ultralytics_oracle as oracle
from parity import yolov5_oracle
from yolo_dali.cli.bench.media import FULL_HD, LOOP_FRAMES, SMALL, Media

THEIR_FRAMES, OUR_FRAMES = 1920, 7680  # Whole loops, and whole batches.
BOXES_PER_FRAME = 10


def pictures_of(video, step):
    capture = cv2.VideoCapture(str(video))
    frames = (capture.read()[1] for _ in range(LOOP_FRAMES))
    return list(itertools.islice(frames, 0, None, step))


def threshold_for(model, loop, settings):
    """The `conf` that leaves `BOXES_PER_FRAME` after NMS."""
    scores = torch.cat([result.boxes.conf for result in model.predict(loop, stream=True, conf=0.01, **settings)])
    return float(scores.sort(descending=True).values[: BOXES_PER_FRAME * LOOP_FRAMES][-1])


def timed(model, video, settings):
    """Returns the figures, each frame's boxes, and the last picture of the first batch."""
    times, boxes, start = [], [], time.perf_counter()
    for result in model.predict(video, stream=True, **settings):
        times.append(time.perf_counter())
        boxes.append(result.boxes.data)
        if len(boxes) == settings["batch"]:
            picture = result.orig_img
    figures = {
        "frames": len(times),
        "frames/s": round((len(times) - settings["batch"]) / (times[-1] - times[0]), 1),
        "start-up s": round(times[0] - start, 3),
        "ms a frame": {stage: round(ms, 3) for stage, ms in model.predictor.speed.items()},
    }
    return figures, boxes, picture


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small pictures and few, to try it without a GPU")
    parser.add_argument("--half", action="store_true", help="run the model in fp16")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()) or not (root := yolov5_oracle.find_root()):
        raise SystemExit("this needs Ultralytics and YOLOv5 (see docs/testing.md), and a GPU or --tiny")
    size_hw, imgsz, batch = (SMALL, 128, 8) if options.tiny else (FULL_HD, 640, 32)
    counts = (LOOP_FRAMES, 2 * LOOP_FRAMES) if options.tiny else (THEIR_FRAMES, OUR_FRAMES)
    settings = {"imgsz": imgsz, "batch": batch, "device": 0 if torch.cuda.is_available() else "cpu", "verbose": False}
    settings |= {"quantize": 16} if options.half else {}
    with tempfile.TemporaryDirectory() as folder:
        oracle.go_offline(yolov5_oracle.Yolov5(root, Path(folder)))
        from yolo_dali.ultralytics import predictor

        media = Media(Path(folder), 1)
        short, long = (media.long_video(size_hw, frames).files[0] for frames in counts)
        model = oracle.tuned("yolo11n", pictures_of(short, LOOP_FRAMES // 4), imgsz, candidates=2 * BOXES_PER_FRAME)
        settings["conf"] = threshold_for(model, media.clip(size_hw, LOOP_FRAMES, bits=8), settings)  # It warms up too.

        theirs, expected, expected_picture = timed(model, short, settings)
        settings["predictor"] = predictor(model)
        next(model.predict(short, stream=True, **settings))
        ours, boxes, picture = timed(model, long, settings)
        decoder = model.predictor.dataset.reader.decoders[long].name
    is_equal = (len(expected), len(boxes)) == counts and np.array_equal(picture, expected_picture)
    is_equal = is_equal and all(map(torch.equal, boxes, expected))
    report = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "ultralytics": theirs,
        "ours": ours | {"decoder": decoder},
        "ratio": round(ours["frames/s"] / theirs["frames/s"], 2),
        "boxes per frame": round(sum(map(len, expected)) / len(expected), 1),
        "equal": is_equal,
    }
    print(json.dumps(report))
    raise SystemExit(0 if is_equal else "the outputs differ")


if __name__ == "__main__":
    main()
