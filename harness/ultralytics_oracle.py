"""Seeded random Ultralytics models, and the comparison of their results. Call `go_offline` before the rest."""

import os

import numpy as np
import torch

from harness import reference

PARTS = ("boxes", "masks", "keypoints", "obb")
SIZE = 128
COMMON = {"imgsz": SIZE, "device": 0 if torch.cuda.is_available() else "cpu", "verbose": False}


def go_offline(yolov5):
    """Ultralytics reads these as it is imported."""
    os.environ.update(yolov5.settings)


def tuned(name, pictures, size, candidates=10):
    """A model for which about `candidates` boxes in each of these BGR pictures pass, a third with a high score."""
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO(f"{name}.yaml")
    network, head = model.model, model.model.model[-1]
    inputs = torch.from_numpy(np.stack([reference.boxed(picture, size) for picture in pictures])).float() / 255
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # Without real statistics, the input fades out within a few layers.
            layer.weight.data.fill_(0.3)  # Nearly linear layers keep a box from one frame to the next.
            layer.bias.data.fill_(1.0)
    with torch.no_grad():
        for boxes in head.cv2:
            boxes[-1].bias.view(4, -1).copy_(-0.25 * torch.arange(head.reg_max))  # Some three cells each way.
        features = network.train()(inputs)["feats"]
        head.eval()
        for classes, level in zip(head.cv3, features, strict=True):
            classes[-1].bias -= classes(level).mean((0, 2, 3))  # Or one class would always win.
        logits = network.eval()(inputs)[1]["scores"].amax(1).flatten().sort(descending=True).values
        passing = candidates * len(pictures)
        gain = 3 / (logits[passing // 3] - logits[passing])
        for classes in head.cv3:
            classes[-1].weight *= gain
            classes[-1].bias.sub_(logits[passing]).mul_(gain).sub_(1.1)  # The logit of the default threshold, 0.25.
    return model


def tensors(result):
    return {name: getattr(result, name).data for name in PARTS if getattr(result, name) is not None}


def same_predictions(ours, theirs):
    """Of two `Results`, leaving their pictures unread."""
    mine, expected = tensors(ours), tensors(theirs)
    return (
        (ours.path, ours.orig_shape, ours.names, list(mine))
        == (theirs.path, theirs.orig_shape, theirs.names, list(expected))
    ) and all(
        (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
        for a, b in zip(mine.values(), expected.values(), strict=True)
    )
