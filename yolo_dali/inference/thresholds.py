"""The settings of NMS, which come from the caller, or else from the model."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from yolo_dali.runtime import arguments


class Thresholds(NamedTuple):
    """A setting that is None is left open."""

    min_score: Any = None
    max_overlap: Any = None
    classes: Any = None
    is_agnostic: Any = None
    max_boxes: Any = None

    @classmethod
    def checked(cls, conf_thres: Any, iou_thres: Any, classes: Any, agnostic_nms: Any, max_det: Any) -> Thresholds:
        return cls(
            None if conf_thres is None else arguments.fraction("conf_thres", conf_thres),
            None if iou_thres is None else arguments.fraction("iou_thres", iou_thres),
            None if classes is None else [arguments.whole("classes", kind, 0) for kind in np.ravel(classes)],
            None if agnostic_nms is None else bool(agnostic_nms),
            None if max_det is None else arguments.whole("max_det", max_det, 0),
        )

    @classmethod
    def if_plain(cls, conf_thres: Any, iou_thres: Any, classes: Any, agnostic: Any, max_det: Any) -> Thresholds | None:
        """Reads the arguments of a call to the model's own NMS. The result is hashable, or None if any is unusual."""
        kinds = classes if isinstance(classes, list | tuple) else [] if classes is None else [classes]
        are_fractions = all(type(each) in (int, float) and 0 <= each <= 1 for each in (conf_thres, iou_thres))
        if not (are_fractions and all(type(each) is int and each >= 0 for each in (max_det, *kinds))):
            return None
        return cls(conf_thres, iou_thres, None if classes is None else tuple(kinds), bool(agnostic), max_det)

    def completed_by(self, defaults: Thresholds) -> Thresholds:
        return Thresholds(*(default if own is None else own for own, default in zip(self, defaults, strict=True)))


OF_DETECT_PY = Thresholds(0.25, 0.45, None, False, 1000)
