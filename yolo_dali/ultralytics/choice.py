"""Chooses between our predictor and the model's own. It must load beside any version of Ultralytics."""

from __future__ import annotations

import functools
import re
from typing import Any

from ultralytics import __version__ as installed_version

from yolo_dali.loaders.base import fallback_log

# We repeat their loader's rules, which change between patch releases. So a newer one could differ in silence.
OLDEST_SERVED, NEWEST_SERVED = "8.4.175", "8.4.190"
OWN_LOADER = "Ultralytics' own loader is used, because %s"


def predictor(model: Any) -> type:
    """The `predictor=` argument for this Ultralytics model's `predict` and `track`.

        for result in model.track("cameras.streams", predictor=predictor(model), stream=True): ...

    Files and cameras are then decoded on the model's GPU, and give the results of Ultralytics' own loader.
    Each result also has `frame_number` and `timestamp`. Cameras may be given as {name: url}, and are reconnected.
    What cannot be served exactly goes to Ultralytics' own loader, and the logger `yolo_dali.fallback` says why.
    """
    try:
        theirs = model.task_map[model.task]["predictor"]
    except (AttributeError, KeyError):
        raise TypeError(
            f"model must be an Ultralytics model that can predict, such as YOLO('yolo11n.pt'); got {type(model)}"
        ) from None
    if not _numbers(OLDEST_SERVED) <= _numbers(installed_version) <= _numbers(NEWEST_SERVED):
        _say_once(
            f"ours gives the same results with {OLDEST_SERVED} to {NEWEST_SERVED}, and this is {installed_version}; "
            f"for decoding on the GPU, pip install ultralytics=={NEWEST_SERVED}"
        )
        return theirs
    from yolo_dali.ultralytics import predictors  # It needs names that other versions lack.

    if theirs in predictors.SERVED:
        return predictors.with_our_loader(theirs, batches_detection=installed_version == NEWEST_SERVED)
    _say_once(f"{theirs.__name__} prepares its pictures in its own way")
    return theirs


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@functools.cache  # Programs ask for the predictor at every call.
def _say_once(reason: str) -> None:
    fallback_log.warning(OWN_LOADER, reason)
