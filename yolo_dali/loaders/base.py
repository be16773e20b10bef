"""What the three loaders share: their common arguments, and how they own up to a fallback."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch

from yolo_dali import arguments
from yolo_dali.decode.events import Decoder
from yolo_dali.forks import Origin
from yolo_dali.geometry import Fit
from yolo_dali.gpu.card import CARD_FAILURES, Card, card_of, cause_of
from yolo_dali.gpu.draw import RESIZE_MISMATCH, resize_matches_opencv
from yolo_dali.picture import Pixels

Device = torch.device | str | int | None
Output = Literal["numpy", "torch"]
Size = int | Sequence[int]
Transforms = Callable[[Pixels], Any] | None
Self = TypeVar("Self", bound="Loader")

CPU_BY_CHOICE = "the CPU was asked for"
NO_GPU = "no CUDA device is available"

fallback_log = logging.getLogger("yolo_dali.fallback")


class FallbackError(RuntimeError):
    """An input needs OpenCV, and the loader was made with `fallback=False`."""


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
        self.device = arguments.device(device)
        self._card = card_of(self.device)
        self._why_no_card = NO_GPU if device is None else CPU_BY_CHOICE
        self._fallback = fallback
        self._reasons_logged: set[str] = set()
        self._origin = Origin()

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _refuse_if_inherited(self) -> None:
        if self._origin.inherited:
            raise RuntimeError(
                "this loader was made before a fork, and its threads and CUDA state do not survive one; "
                "make the loader in the child, and start children with the 'spawn' method"
            )

    def _decode_on(self) -> Card | str:
        """The card, if it may decode, or the reason why not."""
        if self._card is None:
            return self._why_no_card
        try:
            return self._card if resize_matches_opencv(self._card) else RESIZE_MISMATCH
        except CARD_FAILURES as failure:
            return f"the GPU kernel cannot run: {cause_of(failure)}"

    def _own_up(self, name: str, decoder: Decoder) -> None:
        """Logs each reason for a fallback once, or raises if fallbacks are forbidden."""
        if decoder.name != "opencv":
            return
        where = f" from frame {decoder.from_frame}" if decoder.from_frame else ""
        if not self._fallback:
            self.close()
            raise FallbackError(f"{name} needs OpenCV{where}, because {decoder.reason}; fallback=True allows that")
        if decoder.reason not in self._reasons_logged:
            self._reasons_logged.add(decoder.reason)
            level = logging.INFO if decoder.reason == CPU_BY_CHOICE else logging.WARNING
            fallback_log.log(level, "%s is decoded by OpenCV%s, because %s", name, where, decoder.reason)
