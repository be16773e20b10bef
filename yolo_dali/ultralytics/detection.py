"""Detection's postprocessing for a whole batch at once. Done image by image, it takes longer than a small model."""

from __future__ import annotations

import sys
from typing import Any

import torch
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils import ops

from yolo_dali.ultralytics.results import Originals

# Both are Ultralytics' defaults. The shift keeps classes apart, and decides how coordinates round.
CLASS_SHIFT_PIXELS, MAX_CANDIDATES = 7680, 30_000


class BatchedDetection(DetectionPredictor):
    """Every number goes through the same operations as in `DetectionPredictor`, so it has the same bits."""

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, **settings: Any) -> list[Results]:
        raw = preds[0] if isinstance(preds, (list, tuple)) else preds
        if isinstance(orig_imgs, Originals) and self._is_plain_nms(raw):
            kept = self._suppressed(raw[: len(orig_imgs)], settings.get("iou", self.args.iou))
            if kept is not None:
                return self.construct_results(kept, img, orig_imgs)
        return super().postprocess(preds, img, orig_imgs, **settings)

    def construct_results(self, preds: list[torch.Tensor], img: torch.Tensor, orig_imgs: Any) -> list[Results]:
        if not isinstance(orig_imgs, Originals) or len({original.shape for original in orig_imgs}) > 1:
            return super().construct_results(preds, img, orig_imgs)
        preds = preds[: len(orig_imgs)]  # Cameras with nothing new fill the rest of the batch.
        together = self.construct_result(torch.cat(preds), img, orig_imgs[0], self.batch[0][0])
        each = zip(orig_imgs, self.batch[0], together.boxes.data.split([len(rows) for rows in preds]), strict=True)
        return [Results(original, path, together.names, boxes) for original, path, boxes in each]

    def _is_plain_nms(self, raw: torch.Tensor) -> bool:
        needs_no_nms = getattr(self.model, "end2end", False) or raw.shape[-1] == 6
        tracker_wants_features = getattr(self, "_feats", None) is not None
        has_valid_thresholds = 0 <= self.args.conf <= 1 and 0 <= self.args.iou <= 1
        # Until something has imported torchvision, Ultralytics uses an NMS of its own.
        return "torchvision" in sys.modules and has_valid_thresholds and not (needs_no_nms or tracker_wants_features)

    def _suppressed(self, raw: torch.Tensor, iou: float) -> list[torch.Tensor] | None:
        """From (N, 4 + classes, anchors) to each image's (K, 6), or None where Ultralytics would thin them first."""
        images, anchors = (raw[:, 4:].amax(1) > self.args.conf).nonzero(as_tuple=True)
        counts = images.bincount(minlength=len(raw)).tolist()
        if max(counts) > MAX_CANDIDATES or sum(counts) > 4 * MAX_CANDIDATES:  # The second bounds our memory.
            return None
        candidates = raw[images, :, anchors]
        scores, classes = candidates[:, 4:].max(1, keepdim=True)
        rows = torch.cat([ops.xywh2xyxy(candidates[:, :4]), scores, classes.float()], 1)
        if self.args.classes is not None:
            is_wanted = torch.isin(classes[:, 0], torch.tensor(self.args.classes, device=raw.device))
            rows, counts = rows[is_wanted], images[is_wanted].bincount(minlength=len(raw)).tolist()
        shifted = rows[:, :4] + rows[:, 5:] * (0 if self.args.agnostic_nms else CLASS_SHIFT_PIXELS)
        nms, most = torch.ops.torchvision.nms, self.args.max_det
        each = zip(rows.split(counts), shifted.split(counts), rows[:, 4].contiguous().split(counts), strict=True)
        return [own[nms(boxes, scores, iou)[:most]] if len(own) else own for own, boxes, scores in each]
