"""A `Model` from Ultralytics' detection weights, loaded as its `predict` loads them. It needs no YOLOv5."""

import functools
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torchvision  # noqa: F401  Without it, Ultralytics would use another NMS than its `predict` does.
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils import ASSETS, checks, files, ops, plotting

from yolo_dali.detect.model import Model, ModelError, blamed, hidden
from yolo_dali.inference.nms import Thresholds
from yolo_dali.loaders.batch import Batch
from yolo_dali.runtime.logs import fallback_log
from yolo_dali.ultralytics.inference import AnchorFreeSuppression, Backend
from yolo_dali.ultralytics.parts import Part
from yolo_dali.ultralytics.probe import is_proved

LIBRARY = SimpleNamespace(
    Annotator=plotting.Annotator,
    colors=plotting.colors,
    save_one_box=plotting.save_one_box,
    increment_path=files.increment_path,
    check_imshow=checks.check_imshow,
    default={"source": ASSETS, "project": "runs/detect"}.get,
)


class UltralyticsModel(Model):
    """Works on a copy of a loaded model, as `predict` does."""

    def __init__(
        self, weights: Any, device: torch.device, img_size: Sequence[int] | None, half: bool, augment: bool
    ) -> None:
        is_loaded = isinstance(weights, torch.nn.Module)
        label = f"the {type(weights).__name__}" if is_loaded else hidden(os.fspath(weights))
        with blamed(f"Ultralytics cannot load {label}"):
            loaded = weights if is_loaded else YOLO(weights)
            network = loaded.model if hasattr(loaded, "task_map") else loaded
            _require_detector(network, label)
            settings = {"device": str(device), "quantize": 16 if half else None}
            predictor = DetectionPredictor(overrides=settings | {"mode": "predict"})
            predictor.setup_model(network, verbose=False)
        trained_size = getattr(loaded, "overrides", {}).get("imgsz", predictor.args.imgsz)
        backend, args = Backend(predictor.model), predictor.args
        backend.names, backend.stride = predictor.model.names, predictor.model.stride
        super().__init__(backend, label, LIBRARY, img_size or np.broadcast_to(trained_size, 2).tolist(), augment=False)
        if augment:
            self.network, self._backend = None, functools.partial(predictor.model, augment=True)
        self.thresholds = Thresholds(args.conf, args.iou, None, args.agnostic_nms, args.max_det)
        if not (has_our_frames := is_proved(Part.FILES)):
            fallback_log.warning("This release of Ultralytics reads files by other rules, so its boxes may differ")
        self.suppression = AnchorFreeSuppression(predictor.model.end2end, has_our_frames and is_proved(Part.NMS))

    def on_originals(self, batch: Batch, boxes: torch.Tensor, images: np.ndarray) -> np.ndarray:
        """Maps boxes to the originals. Unlike detect.py, Ultralytics does not round them."""
        geometries = [batch.geometries[image] for image in images]
        for geometry in set(geometries):
            own = torch.tensor([each == geometry for each in geometries]).nonzero()[:, 0].to(boxes.device)
            placed = ops.scale_boxes(geometry.output_hw, boxes[own, :4], geometry.source_hw)
            boxes[own, :4] = placed + placed.new_tensor(geometry.origin_xy * 2)
        return boxes.cpu().numpy()


def _require_detector(network: Any, label: str) -> None:
    """Asks for the head's own class, since the heads of the other tasks derive from `Detect`."""
    head = network.model[-1] if hasattr(network, "yaml") else None  # An export is only a path.
    if type(head).__name__ not in ("Detect", "v10Detect") or network.yaml.get("channels", 3) != 3:
        raise ModelError(
            f"{label} is not a PyTorch model that detects in colour: use `yolo_dali.ultralytics.predictor`"
        )
