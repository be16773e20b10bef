"""How many cameras Ultralytics keeps up with, on our loader and on its own: python -m parity.ultralytics_cameras

YOLO11n runs on 1080p30 H.264, with `stream_buffer=True`. Keeping up is giving a result for 97% of the frames.
`track` gets as many cameras as `predict` kept up with, which is more than it can take, and shows its rate.
"""

import argparse
import contextlib
import tempfile
import time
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
        limits = []
        with playing(clip) as port:
            for loader, chosen in (("its own loader", DetectionPredictor), ("ours", predictor(model))):
                own = settings | {"predictor": chosen}
                first = max(HOPED_FOR_RATIO * limits[0], 1) if limits else options.first
                predicting = partial(watch, partial(model.predict, **own), folder, port, f"predict, {loader}")
                limits.append(limit_of(ladder(predicting, first, max(first // 6, 1))))
                for tracker in ("bytetrack", "tracktrack"):
                    tracking = partial(model.track, tracker=f"{tracker}.yaml", **own)
                    watch(tracking, folder, port, f"{tracker}, {loader}", max(limits[-1], 1))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"On {device}, predict keeps up with {limits[1]} cameras on our loader, and {limits[0]} on its own")


if __name__ == "__main__":
    main()
