"""detect.py's boxes in your own program. Run it in a YOLOv5 checkout:

python detect_batches.py yolov5s.pt SOURCE
"""

import sys

import torch
from models.common import DetectMultiBackend
from utils.general import non_max_suppression

from yolo_dali import LoadImages, Replay

weights, source = sys.argv[1:]
with LoadImages(source) as loader:
    model = Replay(DetectMultiBackend(weights, loader.device))
    for batch in loader.batches(32, torch.float32, originals=False):
        for index, predictions in enumerate(model(batch.images)[0].split(1)):
            (boxes,) = non_max_suppression(predictions, max_det=1000)  # On a batch, its time limit can drop frames.
            print(batch.paths[index], batch.frame_numbers[index], batch.to_source(boxes, index).tolist())
