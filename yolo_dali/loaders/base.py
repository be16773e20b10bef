"""What the three loaders share: their common arguments, and how they report a fallback."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch

from yolo_dali.decoders.events import Decoder
from yolo_dali.device.card import Card, card_of
from yolo_dali.render.geometry import Fit
from yolo_dali.render.placement import Placement
from yolo_dali.runtime import arguments
from yolo_dali.runtime.errors import CardFailure
from yolo_dali.runtime.forks import Origin
from yolo_dali.runtime.logs import fallback_log

Device = torch.device | str | int | None
Output = Literal["numpy", "torch"]
Size = int | Sequence[int]
Transforms = Callable[[np.ndarray], Any] | None

CPU_BY_CHOICE = "the CPU was asked for"
NO_GPU = "no CUDA device is available"
FORKED = "CUDA was started before this process was forked; start children with the 'spawn' method"
LIBRARIES = {"ffmpeg": "FFmpeg", "opencv": "OpenCV"}

reasons_logged: set[str] = set()  # All loaders share it, since a server makes one for each request.


def watch_item(loader: Loader, runs: Sequence[torch.Tensor], row: int) -> None:
    """Does nothing until `work_ahead` replaces it. It gets each tuple's run of letterboxes, and the next."""


class FallbackError(RuntimeError):
    """An input needs a decoder on the CPU, and the loader was made with `fallback=False`. The message says why."""

    @classmethod
    def of(cls, name: str, decoder: Decoder) -> FallbackError:
        return cls(f"{name} needs {_explained(decoder)}; fallback=True allows that")


def why_cuda_cannot_start() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "fork" in str(error):
            return FORKED
        return f"CUDA does not start ({CardFailure.of(error)}); run `yolo-dali doctor`"
    return ""


class Loader:
    def __init__(
        self,
        img_size: Size,
        stride: int,
        auto: bool,
        transforms: Transforms,
        device: Device,
        output: Output,
        fallback: bool = True,
    ) -> None:
        self._fit = Fit(arguments.size_hw("img_size", img_size), arguments.whole("stride", stride), bool(auto))
        self._as_arrays = arguments.choice("output", output, "numpy", "torch") == "numpy"
        if transforms and not callable(transforms):
            raise ValueError(f"transforms must be None or a function of a BGR array, got {transforms!r}")
        self.img_size, self.stride, self.auto, self.transforms = img_size, stride, auto, transforms
        self._asked_device = arguments.device(device, may_start_cuda=False)
        self._any_device_will_do = arguments.leaves_device_open(device)
        self._placement: Placement | None = None
        self._fallback = fallback
        self._origin = Origin()
        self._loop: Any = None  # What `work_ahead` keeps for the current pass.

    @property
    def device(self) -> torch.device:
        """The device that holds the tensors. Reading this starts CUDA, which the constructor does not."""
        return self._placed().device

    @property
    def _card(self) -> Card | None:
        return self._placed().card

    def _placed(self) -> Placement:
        if self._placement is None or self._placement.origin.inherited:
            device, why_no_card = self._asked_device, NO_GPU if self._any_device_will_do else CPU_BY_CHOICE
            if device.type == "cuda" and (why_no_card := why_cuda_cannot_start()):
                if not self._any_device_will_do:
                    raise RuntimeError(f"{device} cannot be used, because {why_no_card}")
                device = torch.device("cpu")
            self._placement = Placement(device, card_of(device), why_no_card, Origin())
        return self._placement

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_batchable(self, dtype: torch.dtype) -> None:
        arguments.choice("dtype", dtype, torch.uint8, torch.float16, torch.float32)
        if self.transforms:
            raise ValueError("batches() holds letterboxed images, so it cannot be used with transforms")

    def _report_fallback(self, name: str, decoder: Decoder) -> None:
        """Logs each reason for a fallback once, or raises if fallbacks are forbidden."""
        if not decoder.is_fallback:
            return
        if not self._fallback:
            self.close()
            raise FallbackError.of(name, decoder)
        if decoder.reason not in reasons_logged:
            reasons_logged.add(decoder.reason)
            level = logging.INFO if decoder.reason == CPU_BY_CHOICE else logging.WARNING
            fallback_log.log(level, "%s is decoded by %s", name, _explained(decoder))


def _explained(decoder: Decoder) -> str:
    where = f" from frame {decoder.from_frame}" if decoder.from_frame else ""
    return f"{LIBRARIES[decoder.name]}{where}, because {decoder.reason}"
