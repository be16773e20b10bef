"""`work_ahead`: a YOLOv5 script's own loop, with its model, its NMS and its video writer taken off its hands."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import cv2
import torch

from yolo_dali.ahead.lookahead import Lookahead, Place, Upcoming, pays_on
from yolo_dali.encode.writers import WriterOnThread, writer_of
from yolo_dali.inference import replay
from yolo_dali.inference.nms import Suppression, Thresholds
from yolo_dali.loaders import base

NMS = "non_max_suppression"
MODELS = ("BaseModel", "DetectionModel", "Model")  # YOLOv5 6.1 has only the last.
THRESHOLDS = ("conf_thres", "iou_thres", "classes", "agnostic", "max_det")


def work_ahead(video_codec: str | None = None) -> contextlib.ExitStack:
    """Makes a YOLOv5 script's loop over a yolo_dali loader faster, with the same results. Call it once.

    On a GPU, the model and NMS then run ahead on the frames to come, and `cv2.VideoWriter` writes on a thread.
    With a `video_codec`, such as "libx264", `cv2.VideoWriter` becomes `yolo_dali.VideoWriter` instead.

    It replaces `cv2.VideoWriter`, the `forward` of YOLOv5's models, and `non_max_suppression` in the modules that have
    imported it, for the whole process. Use the result in a `with` statement to undo that at its end.
    """
    changes = _Changes()
    if video_codec:
        changes.replace(cv2, "VideoWriter", writer_of(video_codec))
    elif torch.cuda.device_count():  # Unlike `is_available`, this lets YOLOv5 still pick its GPU.
        changes.replace(cv2, "VideoWriter", WriterOnThread)
    changes.replace(base, "watch_item", changes.watch_item)
    return changes.undoing


class _Loop:
    """One pass of a loader, as the script's models see it. The loader owns it, and drops it at the pass's end."""

    def __init__(self) -> None:
        self.place: Place | None = None
        self.lookaheads: dict[torch.nn.Module, Lookahead] = {}

    def move_to(self, letterboxes: torch.Tensor | None, row: int) -> None:
        if letterboxes is None:
            self.place = None
        elif self.place and self.place.frames.parts[0] is letterboxes:
            self.place = Place(self.place.frames, row)
        else:
            self.place = Place(Upcoming([letterboxes]), row)


class _Changes:
    """YOLOv5's modules are searched at each pass's first frame, when the script has made all its imports."""

    def __init__(self) -> None:
        self.undoing, self._per_thread = contextlib.ExitStack(), threading.local()
        self._nms_stand_ins: dict[Callable[..., Any], Callable[..., Any] | None] = {}

    def replace(self, owner: Any, name: str, new: Any) -> None:
        self.undoing.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, new)

    def watch_item(self, loader: base.Loader, letterboxes: torch.Tensor | None, row: int) -> None:
        if loader._loop is None:
            loader._loop = _Loop()
            if pays_on(loader.device):
                self._take_over()
        loader._loop.move_to(letterboxes, row)
        self._per_thread.loop = weakref.ref(loader._loop)

    def _current_loop(self) -> _Loop | None:
        return self._per_thread.loop() if hasattr(self._per_thread, "loop") else None

    def _take_over(self) -> None:
        for name, module in list(sys.modules.items()):
            names = object.__getattribute__(module, "__dict__") if inspect.ismodule(module) else {}
            for kind in map(names.get, MODELS) if f".{name}".endswith(".models.yolo") else ():
                if isinstance(kind, type) and "forward" in vars(kind) and not hasattr(vars(kind)["forward"], "theirs"):
                    self.replace(kind, "forward", self._forward_for(vars(kind)["forward"]))
            if inspect.isfunction(theirs := names.get(NMS)) and theirs.__globals__ is not names:
                if theirs not in self._nms_stand_ins:
                    self._nms_stand_ins[theirs] = self._nms_for(theirs)
                if stand_in := self._nms_stand_ins[theirs]:
                    self.replace(module, NMS, stand_in)

    def _forward_for(self, theirs: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(theirs)
        def forward(model: torch.nn.Module, x: Any, *more: Any, **options: Any) -> Any:
            plain, loop = functools.partial(theirs, model, x, *more, **options), self._current_loop()
            are_images = type(x) is torch.Tensor and x.ndim == 4 and len(x) > 0 and pays_on(x.device)
            is_whole_pass = type(model).forward is forward and not (more or any(options.values()) or model.training)
            if not (loop and are_images and is_whole_pass) or replay.is_running():
                return plain()
            if model not in loop.lookaheads:
                loop.lookaheads[model] = Lookahead(model)
            return loop.lookaheads[model](x, loop.place, plain)

        forward.theirs = theirs  # type: ignore[attr-defined]
        return forward

    def _nms_for(self, theirs: Callable[..., Any]) -> Callable[..., Any] | None:
        """Returns a stand-in for YOLOv5's NMS, or None if that has been edited."""
        signature, stock = inspect.signature(theirs), Suppression(theirs, warns=False)

        @functools.wraps(theirs)
        def non_max_suppression(*positional: Any, **named: Any) -> Any:
            (call := signature.bind(*positional, **named)).apply_defaults()
            given, loop = call.arguments, self._current_loop()
            outputs = given["prediction"]
            predictions = outputs[0] if isinstance(outputs, list | tuple) else outputs
            thresholds = Thresholds.if_plain(*map(given.get, THRESHOLDS))
            if loop and thresholds and not (given["multi_label"] or len(given["labels"]) or given["nm"]):
                suppress = functools.partial(stock.on_device, limits=thresholds)
                for lookahead in loop.lookaheads.values():
                    if (kept := lookahead.suppressed(predictions, thresholds, suppress)) is not None:
                        return [kept]
            return theirs(*positional, **named)

        return non_max_suppression if stock.is_batched else None
