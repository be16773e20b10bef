"""Detection over many files with Ray Data, one actor per GPU. In a YOLOv5 checkout, or with its package:

python ray_detect.py yolov5n.pt SOURCE OUT

OUT gets Parquet files with a row for each frame.
"""

import itertools
import os
import sys

import pyarrow as pa
import ray

from yolo_dali import Detector, LoadImages

IMAGES_PER_TASK = ROWS_PER_TABLE = 256
CORES_PER_CPU_ACTOR = 4
SCHEMA = pa.schema({"path": pa.string(), "frame": pa.int64(), "boxes": pa.list_(pa.list_(pa.float32()))})


class Actor:
    def __init__(self, weights, checkout):
        self.detector = Detector(weights, yolov5=checkout)  # Ray hides the other GPUs.

    def __call__(self, tasks):
        """Ray runs a lost task again, so results are yielded, and never written from here."""
        for files in tasks["files"].to_pylist():
            results = self.detector(files, originals=False)
            rows = ({"path": f.path, "frame": f.frame_number, "boxes": f.boxes.tolist()} for f in results)
            while some := list(itertools.islice(rows, ROWS_PER_TABLE)):
                yield pa.Table.from_pylist(some, schema=SCHEMA)


weights, source, out = map(os.path.abspath, sys.argv[1:])
if os.path.isdir(out) and os.listdir(out):
    sys.exit(f"{out} is not empty, and its rows would mix with the new ones; name another folder")
listing = LoadImages(source, device="cpu")
count = listing.video_flag.count(False)
images, videos = listing.files[:count], listing.files[count:]
tasks = [[video] for video in videos] + [images[at : at + IMAGES_PER_TASK] for at in range(0, count, IMAGES_PER_TASK)]

ray.init(ignore_reinit_error=True)
cluster = ray.cluster_resources()
if actors := int(cluster.get("GPU", 0)):
    resources = {"num_gpus": 1}
else:
    cores = int(cluster["CPU"]) - 1  # One is left for writing.
    actors, resources = max(cores // CORES_PER_CPU_ACTOR, 1), {"num_cpus": min(cores, CORES_PER_CPU_ACTOR)}

ray.data.from_items([{"files": files} for files in tasks], override_num_blocks=len(tasks)).map_batches(
    Actor,
    fn_constructor_args=[weights, os.getcwd() if os.path.exists("detect.py") else None],
    batch_size=1,
    batch_format="pyarrow",
    compute=ray.data.ActorPoolStrategy(size=min(actors, len(tasks))),
    **resources,
).write_parquet(out)
