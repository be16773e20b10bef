"""Runs the model and its NMS ahead of the predictor's loop on files, and the model as one CUDA graph on cameras."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils import nms

from yolo_dali.ahead.lookahead import MAX_FRAMES, Lookahead
from yolo_dali.inference.nms import Suppression, Thresholds
from yolo_dali.ultralytics.cameras import Cameras
from yolo_dali.ultralytics.dataset import Dataset
from yolo_dali.ultralytics.parts import Part, Parts, is_stock
from yolo_dali.ultralytics.results import Original, Originals


class Backend(torch.nn.Module):
    """Ultralytics' `AutoBackend`, with the network among its modules."""

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self.backend, self.network = backend, backend.model

    def forward(self, image: torch.Tensor) -> Any:
        return self.backend(image)


class ModelAhead(Parts):
    _image: torch.Tensor | None = None

    def setup_source(self, source: Any, *arguments: Any, **settings: Any) -> None:
        self.device = self.model.device
        super().setup_source(source, *arguments, **settings)
        is_one_by_one = isinstance(self.dataset, Dataset) and self.dataset.bs == 1
        is_eager = self.model.format == "pt" and not self.args.compile
        if (is_one_by_one or isinstance(self.dataset, Cameras)) and is_eager and self._may_work_ahead(Part.MODEL):
            self._backend = Backend(self.model)
            self._lookahead = Lookahead(self._backend)
            self._closing.callback(self._end_lookahead)
            if is_one_by_one:
                self.dataset.frames_ahead = MAX_FRAMES
            # Ultralytics now makes its timers, which on CUDA would wait for all work ahead, six times for each frame.
            self.device = torch.device("cpu")

    def run_callbacks(self, event: str) -> None:
        if event == "on_predict_start":
            self.device = self.model.device
        super().run_callbacks(event)

    def preprocess(self, im: Any) -> torch.Tensor:
        self._image = super().preprocess(im)
        return self._image

    def inference(self, im: torch.Tensor, *arguments: Any, **settings: Any) -> Any:
        plain = functools.partial(super().inference, im, *arguments, **settings)
        has_options = arguments or settings or self.args.augment or self.args.embed or self.args.visualize
        if not self._lookahead or has_options or self.model is not self._backend.backend:
            self._outputs = None
            return plain()
        if self._backend.network is not self.model.model:
            self._backend.network = self.model.model
        is_untouched = im is self._image and self._is_stock("preprocess", "inference")
        self._outputs = self._lookahead(im, self.batch[1].place, plain, is_untouched)
        return self._outputs

    def _end_lookahead(self) -> None:
        self._lookahead = self._image = self._outputs = None
        if self.batch:
            self.batch[1].place = None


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


class BatchedDetection(Parts, DetectionPredictor):
    """Every number goes through the same operations as in `DetectionPredictor`, so it has the same bits."""

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, **settings: Any) -> list[Results]:
        if isinstance(orig_imgs, Originals):
            is_untouched = self._is_untouched(preds)
            raw = preds[0] if isinstance(preds, (list, tuple)) else preds
            preds = raw[: len(orig_imgs)]  # Cameras with nothing new fill the rest of the batch.
            if (boxes := self._boxes(preds, img, orig_imgs, is_untouched, **settings)) is not None:
                each = zip(orig_imgs, self.batch[0], boxes, strict=True)
                return [Results(original, path, self.model.names, own) for original, path, own in each]
        return super().postprocess(preds, img, orig_imgs, **settings)

    def _is_untouched(self, preds: Any) -> bool:
        """Tells whether predictions come straight from the model, or are the default tracker's own copy of them."""
        is_trackers_copy = self._keeps_boxes_on_host and preds is getattr(self, "_raw_preds", None)
        is_own = self._outputs is not None and (preds is self._outputs or is_trackers_copy)
        return is_own and self._is_stock("inference", "postprocess", "_orig_postprocess")

    def _boxes(
        self, raw: torch.Tensor, img: torch.Tensor, originals: Originals, is_untouched: bool, **settings: Any
    ) -> Sequence[torch.Tensor] | None:
        """Returns each picture's boxes on its original, or None where Ultralytics has to find them."""
        args, is_end_to_end = self.args, getattr(self.model, "end2end", False) or raw.shape[-1] == 6
        iou = settings.pop("iou", args.iou)
        limits = Thresholds.if_plain(args.conf, iou, args.classes, args.agnostic_nms, args.max_det)
        needs_more = settings or getattr(self, "_feats", None) is not None  # A tracker may want each box's features.
        has_one_shape = len({original.shape for original in originals}) == 1
        if not (limits and has_one_shape and self._is_stock("construct_results", "construct_result")) or needs_more:
            return None
        suppression = AnchorFreeSuppression(is_end_to_end, self._may_replace(Part.NMS))
        if not suppression.is_batched:
            return None
        suppress = functools.partial(self._placed, suppression, limits, img, originals[0])
        if self._lookahead:
            key = limits, img.shape, originals[0].shape, self._keeps_boxes_on_host
            if (boxes := self._lookahead.suppressed(raw, key, suppress, is_untouched)) is not None:
                return [boxes]
        return suppress(raw)

    def _placed(
        self,
        suppression: AnchorFreeSuppression,
        limits: Thresholds,
        img: torch.Tensor,
        like: Original,
        raw: torch.Tensor,
    ) -> Sequence[torch.Tensor]:
        kept = suppression(raw, limits)
        rows = torch.from_numpy(np.concatenate(kept)).to(raw.device)
        boxes = self.construct_result(rows, img, like, "").boxes.data  # A GPU rounds its division in its own way.
        return (boxes.cpu() if self._keeps_boxes_on_host else boxes).split(list(map(len, kept)))
