"""How many cameras Ultralytics keeps up with, on our loader and on its own: python -m parity.ultralytics_cameras

YOLO11n runs on 1080p30 H.264, with `stream_buffer=True`. Keeping up is giving a result for 97% of the frames.
`track` first gets as many cameras as `predict` kept up with on its own loader. That rate tells where to seek its limit.
"""

import argparse
import contextlib
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

from parity import ultralytics_oracle as oracle
from parity import yolov5_oracle
from parity.ultralytics_speed import BOXES_PER_FRAME, pictures_of, threshold_for
from yolo_dali.cli.bench.cameras import KEPT_UP_SHARE, ladder, limit_of, playing
from yolo_dali.cli.bench.measure import Result
from yolo_dali.cli.bench.media import LOOP_FRAMES, Media
from yolo_dali.cli.samples import FPS

SETTLE_SECONDS, WINDOW_SECONDS = 1.0, 2.5
HOPED_FOR_RATIO = 3
TRACKERS = ("bytetrack", "tracktrack")


def watch(run, folder, port, contender, count):
    (listed := folder / "cameras.streams").write_text("\n".join(f"http://127.0.0.1:{port}/{n}" for n in range(count)))
    batches, speeds = [], []  # When each ended, and how many results there had been.
    with contextlib.closing(run(listed, stream=True, stream_buffer=True)) as results:
        for seen, result in enumerate(results):
            if not seen:
                start = time.perf_counter() + SETTLE_SECONDS
            if result is run.func.__self__.predictor.results[-1] and (now := time.perf_counter()) > start:
                batches.append((now, seen))
                speeds.append(list(result.speed.values()))
                if now > batches[0][0] + WINDOW_SECONDS:
                    break
    seconds, frames = np.subtract(batches[-1], batches[0])
    rate = frames / seconds
    notes = {"cameras": count, "kept up": int(rate >= KEPT_UP_SHARE * FPS * count), "ms a frame": 1000 / rate}
    notes |= dict(zip(result.speed, np.mean(speeds, 0), strict=True))
    print((outcome := Result("Ultralytics on cameras", contender, rate, rate, rate, notes=notes)).line(), flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=8, help="how many cameras its own loader tries first")
    parser.add_argument("--imgsz", type=int, default=640)
    options = parser.parse_args()
    if not (root := yolov5_oracle.find_root()):
        raise SystemExit("this needs Ultralytics and YOLOv5 (see docs/testing.md)")
    settings = {"imgsz": options.imgsz, "device": 0 if torch.cuda.is_available() else "cpu", "verbose": False}
    with tempfile.TemporaryDirectory() as folder:
        oracle.go_offline(yolov5_oracle.Yolov5(root, folder := Path(folder)))
        from ultralytics.models.yolo.detect import DetectionPredictor

        from yolo_dali.ultralytics import predictor

        clip = Media(folder, 0.2).camera_loop()
        model = oracle.tuned("yolo11n", pictures_of(clip, LOOP_FRAMES // 4), options.imgsz, 2 * BOXES_PER_FRAME)
        settings["conf"] = threshold_for(model, clip, settings)
        limits = defaultdict(list)  # By job: its own loader's, then ours.
        with playing(clip) as port:
            for loader, chosen in (("its own loader", DetectionPredictor), ("ours", predictor(model))):
                own, so_far = settings | {"predictor": chosen}, limits["predict"]
                first = max(HOPED_FOR_RATIO * so_far[0], 1) if so_far else options.first
                predicting = partial(watch, partial(model.predict, **own), folder, port, f"predict, {loader}")
                so_far.append(limit_of(ladder(predicting, first, max(first // 6, 1))))
                for tracker in TRACKERS:
                    run = partial(model.track, tracker=f"{tracker}.yaml", **own)
                    tracking = partial(watch, run, folder, port, f"{tracker}, {loader}")
                    rate = tracking(max(so_far[0], 1)).frames_per_second
                    limits[tracker].append(limit_of(ladder(tracking, max(int(rate / FPS), 1), 1)))
    print("On", torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU")
    for job, (theirs, ours) in limits.items():
        print(f"{job} keeps up with {ours} cameras on our loader, and {theirs} on its own")


if __name__ == "__main__":
    main()
