"""The boxes that YOLOv5's NMS keeps of each image, with all but two steps done for the whole batch."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

MAX_CANDIDATES = 30_000
CLASS_SPACING = 7680  # YOLOv5 moves the classes this far apart, and the rounding of that decides close overlaps.

Boxes = tuple[torch.Tensor, list[int]]  # Rows of x1, y1, x2, y2, score and class; and how many each image has.

log = logging.getLogger("yolo_dali.fallback")


@dataclass
class Suppression:
    """People edit their YOLOv5's NMS, so ours is held to `theirs` on the first batch with boxes."""

    theirs: Callable[..., list[torch.Tensor]]
    min_score: float
    max_overlap: float
    classes: Sequence[int] | None
    is_agnostic: bool
    max_boxes: int
    agrees: bool | None = None

    def __call__(self, predictions: torch.Tensor) -> Boxes:
        if self.agrees:
            return self.batched(predictions)
        settings = self.min_score, self.max_overlap, self.classes, self.is_agnostic
        kept = [self.theirs(one.clone(), *settings, max_det=self.max_boxes)[0] for one in predictions.split(1)]
        rows, counts = torch.cat(kept), list(map(len, kept))
        if self.agrees is None and len(rows):
            our_rows, our_counts = self.batched(predictions)
            self.agrees = counts == our_counts and torch.equal(rows, our_rows)
            if not self.agrees:
                log.warning("NMS runs frame by frame, because this YOLOv5 has one of its own")
        return rows, counts

    def batched(self, predictions: torch.Tensor) -> Boxes:
        from torchvision.ops import nms  # It comes with YOLOv5, and is slow to import.

        rows, counts = self._candidates(predictions)
        # fp16 scores often tie. How a GPU's sort orders those depends on their number, so each image sorts its own.
        orders = [scores.argsort(descending=True) for scores in rows[:, 4].split(counts)]
        rows, counts = _picked(rows, counts, orders, MAX_CANDIDATES)
        corners = rows[:, :4] if self.is_agnostic else rows[:, :4] + rows[:, 5:] * CLASS_SPACING
        images = zip(corners.contiguous().split(counts), rows[:, 4].contiguous().split(counts), strict=True)
        return _picked(rows, counts, [nms(*image, self.max_overlap) for image in images], self.max_boxes)

    def _candidates(self, predictions: torch.Tensor) -> Boxes:
        images, anchors = torch.nonzero(predictions[..., 4] > self.min_score, as_tuple=True)
        found = predictions[images, anchors]
        scores, classes = (found[:, 5:] * found[:, 4:5]).max(dim=1)
        centres, reaches = found[:, :2], found[:, 2:4] / 2
        is_wanted = scores > self.min_score
        if self.classes is not None:
            is_wanted &= torch.isin(classes, torch.tensor(self.classes, device=classes.device))
        rows = torch.column_stack([centres - reaches, centres + reaches, scores, classes.float()])
        return rows[is_wanted], images[is_wanted].cpu().bincount(minlength=len(predictions)).tolist()


def _picked(rows: torch.Tensor, counts: list[int], picks: list[torch.Tensor], most: int) -> Boxes:
    """`picks` has indices into each image's own rows."""
    picks = [pick[:most] if len(pick) > most else pick for pick in picks]
    picked_counts = list(map(len, picks))
    starts = torch.tensor([0, *itertools.accumulate(counts[:-1])]).repeat_interleave(torch.tensor(picked_counts))
    return rows[torch.cat(picks) + starts.to(rows.device)], picked_counts
