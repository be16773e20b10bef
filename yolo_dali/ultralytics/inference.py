"""Runs the model ahead of the predictor's loop on files with `batch=1`, and as one CUDA graph on cameras."""

import functools
from typing import Any

import torch

from yolo_dali.ahead.lookahead import MAX_FRAMES, Lookahead
from yolo_dali.ultralytics.cameras import Cameras
from yolo_dali.ultralytics.dataset import Dataset
from yolo_dali.ultralytics.parts import Part, Parts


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
