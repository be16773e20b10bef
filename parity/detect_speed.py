"""Times docs/examples/detect_batches.py against unmodified detect.py: python -m parity.detect_speed"""

import json
import tempfile
from pathlib import Path

import torch

from parity import yolov5_oracle
from yolo_dali.cli.bench.media import FULL_HD, Media

# Both are timed inside their process, from loading the model to the last box. Imports are left out.
TIMED = """
import runpy, sys, time
script, function, *sys.argv[1:] = sys.argv[1:]
names = runpy.run_path(script)
start = time.perf_counter()
eval(function, {**names, "sys": sys})
print("SECONDS", time.perf_counter() - start)
"""
THEIRS = "run(weights=sys.argv[1], source=sys.argv[2], imgsz=[640, 640], nosave=True, half=True, project='runs')"


def frames_per_second(yolov5, media, frames, script, call):
    log = yolov5.run(
        "-c", TIMED, script, call, yolov5.weights(size="s"), media.long_video(FULL_HD, frames), "boxes.csv"
    )
    return frames / float(log.partition("SECONDS")[2].split()[0])


def main():
    if not torch.cuda.is_available() or not (root := yolov5_oracle.find_root()):
        raise SystemExit("this needs a GPU and YOLOv5: see docs/testing.md")
    with tempfile.TemporaryDirectory() as folder:
        yolov5, media = yolov5_oracle.Yolov5(root, Path(folder)), Media(Path(folder), 1)
        example = yolov5_oracle.REPOSITORY / "docs/examples/detect_batches.py"
        theirs = frames_per_second(yolov5, media, 1200, yolov5.script("detect"), THEIRS)
        ours = frames_per_second(yolov5, media, 24_000, example, "detect(*sys.argv[1:])")
        boxes = Path(folder, "boxes.csv").read_bytes().count(b"\n") / 24_000
    print(json.dumps({"detect.py": theirs, "batches": ours, "ratio": ours / theirs, "boxes per frame": boxes}))


if __name__ == "__main__":
    main()
