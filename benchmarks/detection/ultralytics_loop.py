"""A user's loop over Ultralytics' results, as a program: ultralytics_loop.py WEIGHTS VIDEO FOLDER JOB

JOB is JSON, with the `method`, its `settings`, and the arguments of our predictor in `ours`, or null for theirs.
It writes each frame's boxes into FOLDER/labels, and prints its figures as JSON.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path


def main(weights: str, video: str, folder: str, job_text: str) -> None:
    from ultralytics import YOLO

    model, job, times, boxes = YOLO(weights), json.loads(job_text), [], []
    if job["ours"] is not None:
        from yolo_dali.ultralytics import predictor

        job["settings"]["predictor"] = predictor(model, **job["ours"])
    for result in getattr(model, job["method"])(video, stream=True, verbose=False, save_dir=folder, **job["settings"]):
        boxes.append(result.boxes.data.cpu().numpy())
        times.append(time.time())
    timed = times[len(times) // 3 :]
    rate = (len(timed) - 1) / (time.time() - timed[0])  # A saved video is complete by now.
    (labels := Path(folder, "labels")).mkdir(parents=True)
    for number, rows in enumerate(boxes, 1):
        (labels / f"{Path(video).stem}_{number}.txt").write_text(repr(rows.tolist()))
    print(json.dumps({"frames": len(times), "rate": rate, "boxes": sum(map(len, boxes)), "first at": times[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
