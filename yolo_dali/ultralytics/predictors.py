"""Ultralytics' predictors, reading through our loader where that gives the same results."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from ultralytics.data.loaders import LoadImagesAndVideos
from ultralytics.engine.predictor import BasePredictor
from ultralytics.models.yolo import detect, obb, pose, segment

from yolo_dali.loaders.base import fallback_log
from yolo_dali.loaders.batch import scaled
from yolo_dali.sources.finding import suffix_of
from yolo_dali.ultralytics.choice import OWN_LOADER
from yolo_dali.ultralytics.dataset import Dataset, Originals
from yolo_dali.ultralytics.detection import BatchedDetection
from yolo_dali.ultralytics.reader import Reader
from yolo_dali.ultralytics.results import Unfetched, made_lazy

SERVED = (detect.DetectionPredictor, segment.SegmentationPredictor, pose.PosePredictor, obb.OBBPredictor)
# Ultralytics has its own ways with TIFF, AVIF and HEIF.
IMAGES_READ_ALIKE = ("bmp", "jp2", "jpeg", "jpg", "mpo", "png", "webp")


@functools.cache  # Given another class, a model would drop its predictor, and its trackers with it.
def with_our_loader(theirs: type, batches_detection: bool) -> type:
    base = BatchedDetection if batches_detection and theirs is detect.DetectionPredictor else theirs
    return type(theirs.__name__, (OurLoader, base), {"__module__": __name__})


class OurLoader(BasePredictor):
    """Mixed into a task's predictor. The model keeps that for later calls, so each source is judged afresh."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._unfetched = Unfetched()
        self._reasons_logged: set[str] = set()

    def setup_source(self, source: Any, *arguments: Any, **settings: Any) -> None:
        super().setup_source(source, *arguments, **settings)
        if not (reason := self._why_not_ours(source)):
            theirs: LoadImagesAndVideos = self.dataset
            model = self.model
            takes_any_shape = model.format == "pt" or (getattr(model, "dynamic", False) and model.format != "imx")
            auto = self.args.rect and takes_any_shape
            reader = Reader(theirs, self.imgsz, int(model.stride), auto, self.device)
            self.dataset: Any = Dataset(theirs, reader)
        elif reason not in self._reasons_logged:
            self._reasons_logged.add(reason)
            fallback_log.warning(OWN_LOADER, reason)

    def preprocess(self, im: Any) -> torch.Tensor:
        if not isinstance(im, Originals):
            return super().preprocess(im)
        if (reader := self.dataset.reader).card:
            self._unfetched.add(im, im.nbytes, reader.budget_bytes)
        return scaled(im.letterboxes(), torch.float16 if self.model.fp16 else torch.float32)

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, **settings: Any) -> Any:
        results = super().postprocess(preds, img, orig_imgs, **settings)
        return list(map(made_lazy, results)) if isinstance(orig_imgs, Originals) else results

    def _why_not_ours(self, source: Any) -> str:
        dataset = self.dataset
        if not isinstance(source, (str, os.PathLike)) or type(dataset) is not LoadImagesAndVideos:
            return "the source is not a file, a folder, a pattern or a list file"
        if (channels := getattr(self.model, "channels", 3)) != 3:
            return f"the model has channels={channels}, not 3"
        if self.device.type not in ("cuda", "cpu"):
            return f"the model is on {self.device}"
        if self.scale_fill:
            return "the predictor stretches its pictures"
        if min(dataset.bs, dataset.vid_stride) < 1:
            return f"batch={dataset.bs} or vid_stride={dataset.vid_stride} is below 1"
        if others := {suffix_of(path) for path in dataset.files[: dataset.ni]}.difference(IMAGES_READ_ALIKE):
            return f"it has its own way of reading .{min(others)} files"
        for callback in self.callbacks.get("on_predict_batch_start", ()):
            if not getattr(callback, "__module__", "").startswith("ultralytics."):
                return "an on_predict_batch_start callback may change the pictures"
        return ""
