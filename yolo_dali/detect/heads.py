"""Tells the two families of detectors apart, and knows the models whose outputs would pass through NMS as nonsense."""

import contextlib
import os
import re
from collections.abc import Sequence

import torch

SEGMENTATION = "is a segmentation model: use `yolo-dali run segment/predict.py`"
CLASSIFICATION = "is a classification model: use `yolo-dali run classify/predict.py`"
ULTRALYTICS = "is an export of an Ultralytics model: give its .pt file, or use `yolo_dali.ultralytics.predictor`"

ULTRALYTICS_FILE = re.compile(r"(yolov5[nsmlx]6?u|yolo(v8|v9|v10|11|12|26)[a-z](-\w+)?)\.pt")
ULTRALYTICS_MODULES = ("ultralytics.nn.tasks", "ultralytics.engine")
PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
END_TO_END_SHAPE = (300, 6)  # YOLOv10 and YOLO26 give their finished boxes in this shape.


def is_ultralytics(weights: object) -> bool:
    """Recognises a loaded model, a file, or a name that Ultralytics would download."""
    if isinstance(weights, torch.nn.Module):
        return any(kind.__module__.startswith(ULTRALYTICS_MODULES) for kind in type(weights).__mro__)
    if not isinstance(weights, str | os.PathLike):
        return False
    with contextlib.suppress(OSError), open(weights, "rb") as file:
        return b"ultralytics.nn.tasks" in file.read(4096)  # The model's class is among the first things stored.
    return bool(ULTRALYTICS_FILE.fullmatch(os.fspath(weights)))


def objection_to_modules(model: torch.nn.Module) -> str | None:
    """Knows heads by name, since each YOLOv5 has classes of its own. A fork's unknown head is let through."""
    modules = list(model.modules())
    names = {kind.__name__ for module in modules for kind in type(module).__mro__}
    if "Segment" in names:
        return SEGMENTATION
    # classify/train.py also saves torchvision's models.
    return CLASSIFICATION if "Classify" in names or isinstance(modules[-1], torch.nn.Linear) else None


def objection_to_outputs(shapes: Sequence[Sequence[int]], size_hw: tuple[int, int]) -> str | None:
    if any(len(shape) == 3 and _is_anchor_free(shape[1], shape[2], size_hw) for shape in shapes):
        return ULTRALYTICS
    if len(shapes) == 2 and any(len(shape) == 4 for shape in shapes):  # The output with four axes holds the masks.
        return SEGMENTATION
    if len(shapes[0]) == 2:
        return CLASSIFICATION
    if len(shapes[0]) != 3 or shapes[0][2] < 6:
        return f"gives an output of shape {tuple(shapes[0])}; a YOLOv5 detector's is (N, anchors, 5 + classes)"
    return None


def _is_anchor_free(rows: int, columns: int, size_hw: tuple[int, int]) -> bool:
    """Ultralytics has a column for each cell of the grids, where YOLOv5 has a few rows."""
    height, width = size_hw
    cells = {sum((height // stride) * (width // stride) for stride in pyramid) for pyramid in PYRAMIDS} - {0}
    return all(rows % count for count in cells) and (columns in cells or (rows, columns) == END_TO_END_SHAPE)
