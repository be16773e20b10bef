"""YOLOv5 with NMS on batches of 32. Run it where YOLOv5 can be imported:

python detect_batches.py yolov5s.pt SOURCE boxes.csv
"""

import csv
import sys

import torch
from torchvision.ops import batched_nms

from yolo_dali import LoadImages

CONFIDENCE, OVERLAP = 0.25, 0.45


def best_boxes(predictions):
    """NMS for a whole batch at once. Returns each box's image index, corners, score and class."""
    class_count = predictions.shape[2] - 5
    image, anchor = torch.nonzero(predictions[..., 4] > CONFIDENCE, as_tuple=True)
    rows = predictions[image, anchor].float()
    score, label = (rows[:, 5:] * rows[:, 4:5]).max(dim=1)
    centre, size = rows[:, :2], rows[:, 2:4]
    corners = torch.cat([centre - size / 2, centre + size / 2], dim=1)
    kept = batched_nms(corners, score, image * class_count + label, OVERLAP)
    kept = kept[score[kept] > CONFIDENCE]
    return [column[kept].cpu() for column in (image, corners, score, label)]


def load_model(weights, device):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    return torch.load(weights, device, weights_only=False)["model"].float().fuse().eval().to(dtype)


@torch.inference_mode()
def detections(model, loader):
    """Yields each batch with its boxes: image index, class, score, and corners on the original picture."""
    for batch in loader.batches(32, next(model.parameters()).dtype):
        image, corners, score, label = best_boxes(model(batch.images)[0])
        yield batch, (image, label, score, batch.to_source(corners, image).round())


def detect(weights, source, table):
    with LoadImages(source) as loader, open(table, "w", newline="") as file:
        writer = csv.writer(file)
        for batch, boxes in detections(load_model(weights, loader.device), loader):
            for index, label, score, corners in zip(*(column.tolist() for column in boxes), strict=True):
                writer.writerow([batch.paths[index], batch.frame_numbers[index], label, score, *corners])


if __name__ == "__main__":
    detect(*sys.argv[1:])
