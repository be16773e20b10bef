"""Reads the predictor's source through our loaders, where that gives the same results."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ultralytics.data.build import check_source
from ultralytics.data.loaders import LoadImagesAndVideos

from yolo_dali.loaders.batch import scaled
from yolo_dali.runtime.logs import fallback_log
from yolo_dali.sources.finding import suffix_of
from yolo_dali.ultralytics.cameras import Cameras
from yolo_dali.ultralytics.choice import OWN_LOADER
from yolo_dali.ultralytics.dataset import Dataset, Reader
from yolo_dali.ultralytics.parts import Part, Parts
from yolo_dali.ultralytics.results import Originals, Unfetched, made_lazy

# Ultralytics has its own ways with TIFF, AVIF and HEIF.
IMAGES_READ_ALIKE = ("bmp", "jp2", "jpeg", "jpg", "mpo", "png", "webp")


class OurLoader(Parts):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._unfetched = Unfetched()
        self._reasons_logged: set[str] = set()

    def setup_source(self, source: Any, *arguments: Any, **settings: Any) -> None:
        if (reason := self._open(source, *arguments, **settings)) and reason not in self._reasons_logged:
            self._reasons_logged.add(reason)
            fallback_log.warning(OWN_LOADER, reason)
        self._closing = contextlib.ExitStack()
        if hasattr(self.dataset, "close"):
            self._closing.callback(self.dataset.close)
        self.dataset.close = self._closing.close

    def preprocess(self, im: Any) -> torch.Tensor:
        if not isinstance(im, Originals):
            return super().preprocess(im)
        if (reader := self.dataset.reader).card:
            self._unfetched.add(im, reader.budget_bytes)
        dtype = torch.float16 if self.model.fp16 else torch.float32
        made = self._lookahead.image_at(im.place, dtype) if self._lookahead else None
        return scaled(im.letterboxes(), dtype) if made is None else made

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, **settings: Any) -> Any:
        return [made_lazy(result, result.orig_img) for result in super().postprocess(preds, img, orig_imgs, **settings)]

    def write_results(self, i: int, *arguments: Any) -> str:
        """Ultralytics names a stream's files after its row."""
        results: Any = self.results
        camera = self.dataset.rows[i] if isinstance(self.dataset, Cameras) else i
        self.results: Any = {camera: results[i]} if camera != i else results
        try:
            return super().write_results(camera, *arguments)
        finally:
            self.results = results

    def _open(self, source: Any, *arguments: Any, **settings: Any) -> str:
        """Sets the dataset. Returns why it is Ultralytics' own, if it is."""
        is_cameras = isinstance(source, Mapping)
        if isinstance(source, (str, int, Path)):
            source, is_cameras, *_ = check_source(source)
        reason = self._why_not_this_model()
        if is_cameras and not (reason := reason or self._why_not_cameras()):
            super().setup_source(cameras := Cameras(), *arguments, **settings)
            picking = {"vid_stride": self.args.vid_stride, "buffer": self.args.stream_buffer}
            cameras.connect(source, on_error=self.on_error, **picking, **self._fit())
            return ""
        if isinstance(source, Mapping):
            raise ValueError(f"named cameras need yolo_dali's loader, which cannot be used because {reason}")
        super().setup_source(source, *arguments, **settings)
        if not (reason := reason or self._why_not_these_files(source)):
            self.dataset = Dataset(self.dataset, Reader(self.dataset, **self._fit()))
        return reason

    def _fit(self) -> dict[str, Any]:
        model = self.model
        takes_any_shape = model.format == "pt" or (getattr(model, "dynamic", False) and model.format != "imx")
        auto = self.args.rect and takes_any_shape
        return {"img_size": self.imgsz, "stride": int(model.stride), "auto": auto, "device": model.device}

    def _why_not_this_model(self) -> str:
        if (channels := getattr(self.model, "channels", 3)) != 3:
            return f"the model has channels={channels}, not 3"
        if self.model.device.type not in ("cuda", "cpu"):
            return f"the model is on {self.model.device}"
        if self.scale_fill:
            return "the predictor stretches its pictures"
        if self._has_users_callback("on_predict_batch_start"):
            return "an on_predict_batch_start callback may change the pictures"
        return ""

    def _why_not_cameras(self) -> str:
        if self.args.embed or self.args.visualize:
            return "embed and visualize need each camera in its row"
        return "" if self._may_replace(Part.CAMERAS) else "this release reads cameras by other rules"

    def _why_not_these_files(self, source: Any) -> str:
        dataset = self.dataset
        if not isinstance(source, str) or type(dataset) is not LoadImagesAndVideos:
            return "the source is not a file, a folder, a pattern, a list file or a camera"
        if not self._may_replace(Part.FILES):
            return "this release reads files by other rules"
        if min(dataset.bs, dataset.vid_stride) < 1:
            return f"batch={dataset.bs} or vid_stride={dataset.vid_stride} is below 1"
        if others := {suffix_of(path) for path in dataset.files[: dataset.ni]}.difference(IMAGES_READ_ALIKE):
            return f"it has its own way of reading .{min(others)} files"
        return ""
