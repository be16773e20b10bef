"""Holds each of our parts to the installed release of Ultralytics, with a tiny model on tiny files."""

import collections
import contextlib
import functools
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import ultralytics
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils import LOGGER

from yolo_dali.encode.writers import OPENCV_WRITER
from yolo_dali.runtime.logs import fallback_log, log
from yolo_dali.ultralytics.choice import TESTED
from yolo_dali.ultralytics.parts import Part
from yolo_dali.ultralytics.predictors import with_our_parts

SIZE, FRAMES, VIDEO_HW = 64, 7, (96, 136)
LAYERS = {"nc": 3, "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 5, "head": [[[2, 3, 4], 1, "Detect", ["nc"]]]}
STILLS = {"a.jpg": (50, 70), "b.jpg": (50, 70), "c.png": (131, 97), "d.png": (21, 43), "e.bmp": (64, 64)}
# For each part: the source, and the settings of each trial.
TRIALS: dict[Part, tuple[str, list[dict[str, Any]]]] = {
    Part.FILES: ("", [{"batch": 2, "vid_stride": 3}, {"batch": 3, "vid_stride": 2, "rect": False}, {"vid_stride": 6}]),
    Part.CAMERAS: ("cameras.streams", [{"stream_buffer": True, "vid_stride": 2, "save_txt": True}]),
    Part.MODEL: ("first.avi", [{}]),
    Part.NMS: ("first.avi", [{"batch": 4}, {"iou": 0.3, "classes": [0, 2]}, {"agnostic_nms": True, "max_det": 2}]),
    Part.TRACKING: ("first.avi", [{"mode": "track"}]),
    Part.SAVING: ("first.avi", [{"save": True, "vid_stride": 2}]),
}


def is_proved(part: Part, tracker: str | None = None) -> bool:
    return ultralytics.__version__ == TESTED or agrees(part, tracker)


@functools.cache
def agrees(part: Part, tracker: str | None) -> bool:
    """Tells whether our predictor with this part gives all that Ultralytics' own gives, and logs it if not."""
    source, trials = TRIALS[part]
    # NMS and the model are tried on our loader's frames. If those differ, neither is ever used.
    parts = frozenset({part, Part.FILES} if part is not Part.SAVING else {part})
    try:
        with tempfile.TemporaryDirectory() as scratch, _leaving_no_trace():
            folder, model = _write_files(Path(scratch)), _tiny_model()
            is_equal = all(
                _outcome(model, folder / source, settings, None) == _outcome(model, folder / source, settings, parts)
                for settings in (trial | ({"tracker": tracker} if tracker else {}) for trial in trials)
            )
        cause = "" if is_equal else "gives other results than yolo_dali"
    except Exception as error:  # A release may have changed anything.
        cause = f"does not work with yolo_dali ({type(error).__name__}: {error})"
    if cause and part not in (Part.FILES, Part.CAMERAS):  # The loader says so itself.
        fallback_log.warning(
            "Ultralytics' own code is used for %s, because %s %s", part.value, ultralytics.__version__, cause
        )
    return not cause


def _outcome(model: torch.nn.Module, source: Path, settings: dict[str, Any], parts: frozenset[Part] | None) -> Any:
    """Returns all that a caller could see of one call. Without `parts`, it calls Ultralytics' own predictor."""
    with tempfile.TemporaryDirectory() as out:
        common = {"imgsz": SIZE, "device": "cpu", "batch": 1, "rect": True, "verbose": False, "save": False}
        kind = DetectionPredictor if parts is None else with_our_parts(DetectionPredictor, None, "raise", is_proved)
        predictor = kind(overrides=common | {"mode": "predict", "conf": 0.25, "save_dir": out} | settings)
        predictor.callbacks, predictor.on_trial = collections.defaultdict(list), parts  # Theirs would report each call.
        if settings.get("mode") == "track":
            from ultralytics.trackers import register_tracker

            register_tracker(predictor, False)
        predictor.setup_model(model, verbose=False)
        seen, preprocess = [], predictor.preprocess

        def watched(pictures: Any) -> torch.Tensor:
            images = preprocess(pictures)
            seen.append([list(predictor.batch[2]), predictor.dataset.mode, images.shape, images.numpy().tobytes()])
            return images

        predictor.preprocess = watched
        results = list(predictor(str(source), stream=True))
        seen += ([each.path, each.boxes.data.tolist(), each.orig_img.tobytes()] for each in results)
        return seen, {path.relative_to(out): path.read_bytes() for path in Path(out).rglob("*.*")}


def _write_files(folder: Path) -> Path:
    """Writes stills of several shapes and three videos, of which one has a header that counts too few frames."""
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    scene, (height, width) = cv2.resize(noise, (256, 192)), VIDEO_HW
    for shift, (name, (rows, columns)) in enumerate(STILLS.items()):
        cv2.imwrite(str(folder / name), scene[shift : shift + rows, :columns])
    (folder / "empty.png").touch()
    for top, name in enumerate(("first.avi", "other.avi", "second.avi")):
        writer = OPENCV_WRITER(str(folder / name), OPENCV_WRITER.fourcc(*"mp4v"), 25, (width, height))
        for left in range(0, 3 * FRAMES, 3):
            writer.write(np.ascontiguousarray(scene[top : top + height, left : left + width]))
        writer.release()
    content = bytearray((folder / "second.avi").read_bytes())
    content[content.index(b"strh") + 40] = FRAMES - 3
    (folder / "second.avi").write_bytes(content)
    (folder / "cameras.streams").write_text(f"{folder / 'first.avi'}\n{folder / 'other.avi'}")
    return folder


def _tiny_model() -> torch.nn.Module:
    """Makes a model whose many boxes overlap, and score high enough for a tracker."""
    from ultralytics.nn.tasks import DetectionModel

    model, random = DetectionModel(LAYERS, verbose=False).eval(), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 4 and "dfl" not in name:
            weight.data.normal_(0, 2 / weight[0].numel() ** 0.5, generator=random)
    head = model.model[-1]
    for boxes, classes in zip(head.cv2, head.cv3, strict=True):
        boxes[-1].bias.data.view(4, -1).copy_(-0.5 * torch.arange(head.reg_max))
        classes[-1].bias.data.zero_()
    return model


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Restores the log levels, the random numbers, torch's threads and the count of track ids afterwards."""
    tracks = getattr(sys.modules.get("ultralytics.trackers.basetrack"), "BaseTrack", None)
    with contextlib.ExitStack() as restoring, torch.random.fork_rng([]), torch.inference_mode(False):
        restoring.callback(torch.set_num_threads, torch.get_num_threads())
        if tracks and hasattr(tracks, "_count"):
            restoring.callback(setattr, tracks, "_count", tracks._count)
        for each in (LOGGER, log, fallback_log):
            restoring.callback(each.setLevel, each.level)
            each.setLevel(logging.ERROR)
        yield
