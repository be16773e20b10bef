"""Our batched NMS, for the outputs of Ultralytics' detection models."""

from __future__ import annotations

import functools
import sys

import numpy as np
import torch
from ultralytics.utils import nms

from yolo_dali.inference.nms import Suppression
from yolo_dali.ultralytics.parts import is_stock


class AnchorFreeSuppression(Suppression):
    """It takes (N, 4 + classes, anchors). A model that needs no NMS gives (N, boxes, 6), which is left to theirs."""

    def __init__(self, is_end_to_end: bool, is_proved: bool) -> None:
        self._theirs = functools.partial(theirs := nms.non_max_suppression, end2end=is_end_to_end)
        # Until something has imported torchvision, Ultralytics uses an NMS of its own.
        self.is_batched = is_proved and is_stock(theirs) and "torchvision" in sys.modules and not is_end_to_end

    def _scored(self, predictions: torch.Tensor, min_score: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        images, anchors = torch.nonzero(predictions[:, 4:].amax(1) > min_score, as_tuple=True)
        found = predictions[images, :, anchors]
        return images, found[:, :4], found[:, 4:]

    def _best_first(self, scores: np.ndarray, images: np.ndarray, device: torch.device) -> np.ndarray:
        """Ultralytics leaves the sorting to torchvision, which keeps ties in their order."""
        return np.lexsort((-scores, images))
