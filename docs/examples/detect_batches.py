"""YOLOv5 with NMS on batches of 32. Run it where YOLOv5 can be imported:

python detect_batches.py yolov5s.pt SOURCE boxes.csv
"""

import csv
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torchvision.ops import batched_nms

from yolo_dali import LoadImages

CONFIDENCE, OVERLAP, CLASS_OFFSET = 0.25, 0.45, 7680
BATCH, SIZE_HW = 32, (384, 640)  # A CUDA graph has one shape. This is what detect.py gives 16:9 footage.


@torch.inference_mode()
def best_boxes(batch, predictions):
    """NMS for a whole batch at once. A box is a row: image index, class, score, corners on the original picture."""
    image, anchor = torch.nonzero(predictions[..., 4] > CONFIDENCE, as_tuple=True)
    rows = predictions[image, anchor].float()
    score, label = (rows[:, 5:] * rows[:, 4:5]).max(dim=1)
    centre, size = rows[:, :2], rows[:, 2:4]
    corners = torch.cat([centre - size / 2, centre + size / 2], dim=1)
    # Classes are set apart as YOLOv5 does it. Setting the images apart too would lose precision in float32.
    kept = batched_nms((corners + CLASS_OFFSET * label[:, None]).double(), score.double(), image, OVERLAP)
    boxes = torch.column_stack([image, label, score, corners])[kept].cpu()
    boxes = boxes[boxes[:, 2] > CONFIDENCE]
    boxes[:, 3:] = batch.to_source(boxes[:, 3:], boxes[:, 0].long()).round()
    return batch, boxes


class Model:
    """On a GPU it replays a CUDA graph, because launching each layer from Python takes longer than running it.

    Make it before the loader starts: nothing else may use the card during the capture.
    """

    @torch.inference_mode()
    def __init__(self, weights):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.layers = torch.load(weights, device, weights_only=False)["model"].float().fuse().eval()
        self.graph = None
        if device == "cuda":
            self.inputs = torch.zeros(BATCH, 3, *SIZE_HW, dtype=torch.uint8, device=device)
            self.layers.half()(self.inputs.half())  # Sets up cuDNN and the model's grids.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.outputs = self.layers(self.inputs.half() / 255)[0]

    def __call__(self, images):
        if self.graph is None:
            return self.layers(images.float() / 255)[0]
        self.inputs[: len(images)] = images
        self.graph.replay()
        return self.outputs[: len(images)].clone()


@torch.inference_mode()
def detections(model, source):
    """Yields each batch with its boxes. NMS keeps waiting for the card, so it runs beside the next batches' model."""
    pending = []
    with LoadImages(source, SIZE_HW, auto=False) as loader, ThreadPoolExecutor(1) as pool:
        for batch in loader.batches(BATCH):
            pending.append(pool.submit(best_boxes, batch, model(batch.images)))
            if len(pending) > 2:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


def detect(weights, source, table):
    with open(table, "w", newline="") as file:
        writer = csv.writer(file)
        for batch, boxes in detections(Model(weights), source):
            for index, label, *rest in boxes.tolist():
                writer.writerow([batch.paths[int(index)], batch.frame_numbers[int(index)], int(label), *rest])


if __name__ == "__main__":
    detect(*sys.argv[1:])
