"""Seeded random Ultralytics models, and the comparison of their results. Call `go_offline` before the rest."""

import os

import numpy as np
import torch

from parity import reference

PARTS = ("boxes", "masks", "keypoints", "obb")


def go_offline(yolov5):
    """Ultralytics reads these as it is imported."""
    os.environ.update(yolov5.settings)


def tuned(name, pictures, size, candidates=10):
    """A model for which about `candidates` boxes in each of these BGR pictures pass, most with a high score."""
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO(f"{name}.yaml")
    network, head = model.model, model.model.model[-1]
    inputs = torch.from_numpy(np.stack([reference.boxed(picture, size) for picture in pictures])).float() / 255
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # Without real statistics, the input fades out within a few layers.
            layer.weight.data.fill_(0.3)  # Nearly linear layers keep a box from one frame to the next.
    with torch.no_grad():
        for boxes, classes in zip(head.cv2, head.cv3, strict=True):
            boxes[-1].bias.view(4, -1).copy_(-0.7 * torch.arange(head.reg_max))
            classes[-1].bias.zero_()
        network.train()(inputs)
        logits = network.eval()(inputs)[1]["scores"].amax(1).flatten().sort(descending=True).values
        passing = candidates * len(pictures)
        gain = 4 / (logits[passing // 2] - logits[passing])
        for classes in head.cv3:
            classes[-1].weight *= gain
            classes[-1].bias.fill_(-1.1 - gain * logits[passing])  # The logit of the default threshold, 0.25.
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
