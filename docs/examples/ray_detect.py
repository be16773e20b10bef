"""Detection over many files with Ray Data, one actor per GPU. Run it in a YOLOv5 checkout:

python ray_detect.py yolov5s.pt SOURCE OUT

OUT gets Parquet files with a row for each frame.
"""

import os
import sys

import pyarrow as pa
import ray
import torch

from yolo_dali import LoadImages, Replay

IMAGES_PER_TASK = 256
CORES_PER_CPU_ACTOR = 4
SCHEMA = pa.schema({"path": pa.string(), "frame": pa.int64(), "boxes": pa.list_(pa.list_(pa.float32()))})


class Detector:
    def __init__(self, weights):
        # Here, and not at the top: only the actors need YOLOv5.
        from models.common import DetectMultiBackend
        from utils.general import non_max_suppression

        self.device = torch.device("cuda" if ray.get_gpu_ids() else "cpu")  # Ray hides the other GPUs.
        self.model, self.nms = Replay(DetectMultiBackend(weights, self.device)), non_max_suppression

    def __call__(self, tasks):
        """Ray runs a lost task again, so results are yielded, and never written from here."""
        for files in tasks["files"].to_pylist():
            with LoadImages(files, device=self.device) as loader:
                for batch in loader.batches(32, torch.float32, originals=False):
                    # Frame by frame: at its time limit, YOLOv5's NMS leaves the rest of a batch without boxes.
                    found = [self.nms(one, max_det=1000)[0] for one in self.model(batch.images)[0].split(1)]
                    boxes = [batch.to_source(rows, index).tolist() for index, rows in enumerate(found)]
                    yield pa.table([batch.paths, batch.frame_numbers, boxes], schema=SCHEMA)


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
    Detector,
    fn_constructor_args=[weights],
    batch_size=1,
    batch_format="pyarrow",
    compute=ray.data.ActorPoolStrategy(size=min(actors, len(tasks))),
    **resources,
).write_parquet(out)
