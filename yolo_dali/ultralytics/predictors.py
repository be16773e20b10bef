"""Ultralytics' predictors, reading through our loader where that gives the same results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from ultralytics.data.build import check_source
from ultralytics.data.loaders import LoadImagesAndVideos
from ultralytics.engine.predictor import BasePredictor
from ultralytics.models.yolo import detect, obb, pose, segment

from yolo_dali.loaders.base import fallback_log
from yolo_dali.loaders.batch import scaled
from yolo_dali.sources.finding import suffix_of
from yolo_dali.ultralytics.cameras import Cameras
from yolo_dali.ultralytics.choice import OWN_LOADER
from yolo_dali.ultralytics.dataset import Dataset
from yolo_dali.ultralytics.detection import BatchedDetection
from yolo_dali.ultralytics.reader import Reader
from yolo_dali.ultralytics.results import Originals, Unfetched, made_lazy, without_fetching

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
        is_cameras = isinstance(source, Mapping)
        if isinstance(source, (str, int, Path)):
            source, is_cameras, *_ = check_source(source)
        reason = self._why_not_this_model()
        if is_cameras and not (reason := reason or self._why_not_cameras()):
            super().setup_source(cameras := Cameras(), *arguments, **settings)
            cameras.connect(source, vid_stride=self.args.vid_stride, buffer=self.args.stream_buffer, **self._fit())
            return
        if isinstance(source, Mapping):
            raise ValueError(f"named cameras need our loader, which cannot be used because {reason}")
        super().setup_source(source, *arguments, **settings)
        if not (reason := reason or self._why_not_these_files(source)):
            self.dataset: Any = Dataset(self.dataset, Reader(self.dataset, **self._fit()))
        elif reason not in self._reasons_logged:
            self._reasons_logged.add(reason)
            fallback_log.warning(OWN_LOADER, reason)

    def preprocess(self, im: Any) -> torch.Tensor:
        if not isinstance(im, Originals):
            return super().preprocess(im)
        if (reader := self.dataset.reader).card:
            self._unfetched.add(im, reader.budget_bytes)
        return scaled(im.letterboxes(), torch.float16 if self.model.fp16 else torch.float32)

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, **settings: Any) -> Any:
        return [made_lazy(result, result.orig_img) for result in super().postprocess(preds, img, orig_imgs, **settings)]

    def run_callbacks(self, event: str) -> None:
        with contextlib.ExitStack() as arranged:
            if event == "on_predict_postprocess_end" and self.args.mode == "track":
                kinds = {type(tracker).__name__ for tracker in getattr(self, "trackers", ())}
                # Ultralytics hands every tracker the picture, and this one never looks at it.
                if kinds == {"BYTETracker"} and not self._has_users_callback(event):
                    arranged.enter_context(without_fetching(self.results))
                if self._has_cameras:
                    arranged.enter_context(self._trackers_lined_up())
            super().run_callbacks(event)

    @contextlib.contextmanager
    def _trackers_lined_up(self) -> Iterator[None]:
        """Ultralytics gives row i to tracker i, so the trackers line up with the cameras that are in this batch."""
        rows = self.dataset.rows
        trackers: list[Any] = self.trackers
        last_paths: list[Any] = self.vid_path
        self.trackers: list[Any] = [trackers[camera] for camera in rows]
        self.vid_path: list[Any] = [last_paths[camera] for camera in rows]
        for camera, result in zip(rows, self.results, strict=True):
            has_changed_size = self.dataset.shapes.setdefault(camera, result.orig_shape) != result.orig_shape
            self.dataset.shapes[camera] = result.orig_shape
            if has_changed_size and (motion := getattr(trackers[camera], "gmc", None)):
                motion.reset_params()  # It would compare every later frame with the last of the old size, and fail.
        try:
            yield
        finally:
            for row, camera in enumerate(rows):
                trackers[camera], last_paths[camera] = self.trackers[row], self.vid_path[row]
            self.trackers, self.vid_path = trackers, last_paths

    def write_results(self, i: int, *arguments: Any) -> str:
        """Ultralytics names a stream's files after its row."""
        results: Any = self.results
        camera = self.dataset.rows[i] if self._has_cameras else i
        self.results: Any = {camera: results[i]} if camera != i else results
        try:
            return super().write_results(camera, *arguments)
        finally:
            self.results = results

    @property
    def _has_cameras(self) -> bool:
        return isinstance(self.dataset, Cameras)

    def _has_users_callback(self, event: str) -> bool:
        functions = (getattr(callback, "func", callback) for callback in self.callbacks.get(event, ()))
        return not all(getattr(function, "__module__", "").startswith("ultralytics.") for function in functions)

    def _fit(self) -> dict[str, Any]:
        model = self.model
        takes_any_shape = model.format == "pt" or (getattr(model, "dynamic", False) and model.format != "imx")
        auto = self.args.rect and takes_any_shape
        return {"img_size": self.imgsz, "stride": int(model.stride), "auto": auto, "device": self.device}

    def _why_not_this_model(self) -> str:
        if (channels := getattr(self.model, "channels", 3)) != 3:
            return f"the model has channels={channels}, not 3"
        if self.device.type not in ("cuda", "cpu"):
            return f"the model is on {self.device}"
        if self.scale_fill:
            return "the predictor stretches its pictures"
        if self._has_users_callback("on_predict_batch_start"):
            return "an on_predict_batch_start callback may change the pictures"
        return ""

    def _why_not_cameras(self) -> str:
        return "embed and visualize need each camera in its row" if self.args.embed or self.args.visualize else ""

    def _why_not_these_files(self, source: Any) -> str:
        dataset = self.dataset
        if not isinstance(source, str) or type(dataset) is not LoadImagesAndVideos:
            return "the source is not a file, a folder, a pattern, a list file or a camera"
        if min(dataset.bs, dataset.vid_stride) < 1:
            return f"batch={dataset.bs} or vid_stride={dataset.vid_stride} is below 1"
        if others := {suffix_of(path) for path in dataset.files[: dataset.ni]}.difference(IMAGES_READ_ALIKE):
            return f"it has its own way of reading .{min(others)} files"
        return ""
