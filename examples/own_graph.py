"""YOLOv5's exact frames in your own DALI graph: python own_graph.py SOURCE"""

import sys

import torch
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator

import yolo_dali

IMAGENET_MEAN, IMAGENET_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


@pipeline_def(batch_size=8, num_threads=2)
def frames(source):
    loaded = yolo_dali.fn.load_images(source, img_size=224, auto=False)
    normalised = fn.crop_mirror_normalize(loaded.images, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return normalised, loaded.file_index, loaded.frame_number


def scores(model, source):
    """Yields each frame's file and number, and the model's output for it."""
    files = yolo_dali.LoadImages(source).files
    for (batch,) in DALIGenericIterator(frames(source), ["images", "file", "frame"]):
        with torch.inference_mode():
            outputs = model.to(batch["images"].device)(batch["images"])
        for file, frame, output in zip(batch["file"].tolist(), batch["frame"].tolist(), outputs, strict=True):
            yield files[file], frame, output


if __name__ == "__main__":
    stand_in = torch.nn.Sequential(torch.nn.Conv2d(3, 10, 7), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    for path, frame, output in scores(stand_in, sys.argv[1]):
        print(path, frame, int(output.argmax()))
