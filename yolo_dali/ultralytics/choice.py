"""Chooses between our predictor and the model's own. It must load beside any version of Ultralytics."""

import re
from typing import Any

import ultralytics

from yolo_dali.encode.encoder import require_encoder
from yolo_dali.runtime import arguments
from yolo_dali.runtime.forks import once
from yolo_dali.runtime.logs import fallback_log

OLDEST, TESTED = "8.4.175", "8.4.190"  # Every release but the tested one is probed.
OWN_LOADER = "Ultralytics' own loader is used, because %s"
_warn_once = once(fallback_log.warning)  # Programs ask for the predictor at every call.


def predictor(model: Any, *, video_codec: str | None = None, on_error: str = "raise") -> type:
    """Returns the `predictor=` argument for this Ultralytics model's `predict` and `track`.

        for result in model.track("cameras.streams", predictor=predictor(model), stream=True): ...

    Files and cameras are then decoded on the model's GPU. The model, the trackers' motion and the saving of videos run
    beside your loop, and the results are those of Ultralytics' own predictor. Each also has `frame_number` and
    `timestamp`. What cannot be served exactly is left to Ultralytics, and the logger `yolo_dali.fallback` says why.

    Args:
        model: An Ultralytics model, such as `YOLO("yolo11n.pt")`.
        video_codec: With an encoder such as "libx264", `save=True` writes MP4 at the frames' true times, and no AVI.
        on_error: For a camera that is down at the start, "raise" raises `ConnectionError`, and "retry" keeps trying.
    """
    try:
        theirs = model.task_map[model.task]["predictor"]
    except (AttributeError, KeyError):
        raise TypeError(
            f"model must be an Ultralytics model that can predict, such as YOLO('yolo11n.pt'); got {type(model)}"
        ) from None
    arguments.choice("on_error", on_error, "raise", "retry")
    if video_codec is not None:
        require_encoder(video_codec)
    if not (reason := why_too_old()):
        try:
            from yolo_dali.ultralytics import predictors, probe
        except ImportError as error:
            reason = f"this release lacks a name that yolo_dali needs ({error.msg.partition(' (')[0]})"
        else:
            if theirs in predictors.SERVED:
                return predictors.with_our_parts(theirs, video_codec, on_error, probe.is_proved)
            reason = f"{theirs.__name__} prepares its pictures in its own way"
    if video_codec:
        raise ValueError(f"video_codec needs yolo_dali's predictor, which cannot be used because {reason}")
    _warn_once(OWN_LOADER, reason)
    return theirs


def why_too_old() -> str:
    installed, oldest = ([*map(int, re.findall(r"\d+", each)[:3])] for each in (ultralytics.__version__, OLDEST))
    return f"Ultralytics {OLDEST} or newer is needed, and this is {ultralytics.__version__}" * (installed < oldest)
