"""`work_ahead`: a YOLOv5 script's own loop, with its model, its NMS and its video writer taken off its hands."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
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

    It replaces `cv2.VideoWriter`, the `forward` of YOLOv5's models, the clock of its `Profile`, and
    `non_max_suppression` wherever it has been imported. Use the result in a `with` statement to undo that at its end.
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

    def move_to(self, runs: Sequence[torch.Tensor], row: int) -> None:
        """Takes the letterboxes of the current run, and those of the next run if it is ready."""
        known = [self.place.frames, self.place.frames.following] if self.place else []
        frames = [_among(known, letterboxes) for letterboxes in runs]
        if len(frames) > 1 and frames[0].shape == frames[1].shape:
            frames[0].following = frames[1]
        self.place = Place(frames[0], row) if frames else None


def _among(known: Sequence[Upcoming | None], letterboxes: torch.Tensor) -> Upcoming:
    return next((each for each in known if each and each.parts[0] is letterboxes), None) or Upcoming([letterboxes])


class _Changes:
    """YOLOv5's modules are searched at each pass's first frame, when the script has made all its imports."""

    def __init__(self) -> None:
        self.undoing, self._per_thread = contextlib.ExitStack(), threading.local()
        self._nms_stand_ins: dict[Callable[..., Any], Callable[..., Any] | None] = {}

    def replace(self, owner: Any, name: str, new: Any) -> None:
        self.undoing.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, new)

    def watch_item(self, loader: base.Loader, runs: Sequence[torch.Tensor], row: int) -> None:
        if loader._loop is None:
            loader._loop = _Loop()
            if pays_on(loader.device):
                self._take_over()
        loader._loop.move_to(runs, row)
        self._per_thread.loop = weakref.ref(loader._loop)

    def _current_loop(self) -> _Loop | None:
        return self._per_thread.loop() if hasattr(self._per_thread, "loop") else None

    def _take_over(self) -> None:
        for name, module in list(sys.modules.items()):
            names = object.__getattribute__(module, "__dict__") if inspect.ismodule(module) else {}
            for kind in map(names.get, MODELS) if f".{name}".endswith(".models.yolo") else ():
                self._wrap(kind, "forward", self._forward_for)
            if f".{name}".endswith(".utils.general"):
                self._wrap(names.get("Profile"), "time", _timer_for)
            if inspect.isfunction(theirs := names.get(NMS)) and theirs.__globals__ is not names:
                if theirs not in self._nms_stand_ins:
                    self._nms_stand_ins[theirs] = self._nms_for(theirs)
                if stand_in := self._nms_stand_ins[theirs]:
                    self.replace(module, NMS, stand_in)

    def _wrap(self, kind: Any, method: str, stand_in_for: Callable[[Any], Any]) -> None:
        if isinstance(kind, type) and (theirs := vars(kind).get(method)) and not hasattr(theirs, "is_ours"):
            self.replace(kind, method, stand_in := functools.wraps(theirs)(stand_in_for(theirs)))
            stand_in.is_ours = True  # type: ignore[attr-defined]

    def _forward_for(self, theirs: Callable[..., Any]) -> Callable[..., Any]:
        def forward(model: torch.nn.Module, x: Any, *more: Any, **options: Any) -> Any:
            plain, loop = functools.partial(theirs, model, x, *more, **options), self._current_loop()
            are_images = type(x) is torch.Tensor and x.ndim == 4 and len(x) > 0 and pays_on(x.device)
            is_whole_pass = type(model).forward is forward and not (more or any(options.values()) or model.training)
            if not (loop and are_images and is_whole_pass) or replay.is_running():
                return plain()
            if model not in loop.lookaheads:
                loop.lookaheads[model] = Lookahead(model)
            return loop.lookaheads[model](x, loop.place, plain)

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


def _timer_for(theirs: Callable[[Any], float]) -> Callable[[Any], float]:
    """Has YOLOv5's timers wait for the script's stream, and not for the whole GPU with its work ahead."""

    def time(timer: Any) -> float:
        if getattr(timer, "cuda", False):
            torch.cuda.current_stream(getattr(timer, "device", None)).synchronize()
            timer = SimpleNamespace(**vars(timer) | {"cuda": False})
        return theirs(timer)

    return time
