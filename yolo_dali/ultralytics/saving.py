"""Draws a video's frames on a pool, and writes them on a thread, while the predictor's loop goes on."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from ultralytics.engine.results import Results

from yolo_dali.encode.encoding import Encoding, InOrder
from yolo_dali.encode.movie import Pace
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.ultralytics.cameras import Cameras
from yolo_dali.ultralytics.parts import Part, Parts
from yolo_dali.ultralytics.results import Original

DRAWING_THREADS, WAITING_FRAMES = 4, 8
MAX_ENDED_VIDEOS = 2  # Their last frames are encoded beside the next video's first.
USUAL_RATE = 30


class Drawing:
    """`result.plot(**settings)` for later, from a copy of all that the loop could change in the meantime."""

    def __init__(self, result: Results, **settings: Any) -> None:
        self._settings, self._result, picture = settings, object.__new__(Results), vars(result)["orig_img"]
        vars(self._result).update(vars(result), names=dict(result.names), orig_img=None)
        self._picture = (isinstance(picture, Original) and picture.unread) or result.orig_img.copy()
        for name in sorted(result._keys, key=("boxes", "obb").__contains__):
            if (part := copy.copy(getattr(result, name))) is not None:
                # The boxes go last, so that their download waits for the other copies. Drawing would download them too.
                is_boxes, data = name in ("boxes", "obb"), part.data
                part.data = (
                    data.to("cpu" if is_boxes else data.device, copy=True) if torch.is_tensor(data) else data.copy()
                )
                setattr(self._result, name, part)

    @torch.inference_mode()
    def __call__(self) -> np.ndarray:
        result = copy.copy(self._result)
        result.orig_img = self._picture.copy()
        return Results.plot(result, **self._settings)


class _Video(NamedTuple):
    encoding: Encoding
    pace: Pace


class SavingAside(Parts):
    """Still images are saved in the loop, as their files may be read at once."""

    _saving: _Saving | None = None

    @property
    def plotted_img(self) -> np.ndarray | None:
        if isinstance(picture := vars(self)["plotted_img"], Drawing):
            self.plotted_img = picture = picture()
        return picture

    @plotted_img.setter
    def plotted_img(self, picture: np.ndarray | Drawing | None) -> None:
        self.__dict__["plotted_img"] = picture

    def write_results(self, i: int, *arguments: Any) -> str:
        self._written = result = self.results[i]
        if not self._saves_aside() or "plot" in vars(result):
            return super().write_results(i, *arguments)
        result.plot = functools.partial(Drawing, result)
        try:
            return super().write_results(i, *arguments)
        finally:
            del result.plot

    def save_predicted_images(self, save_path: Path, frame: int | None = 0) -> None:
        if self.dataset.mode == "image" or not (self.video_codec or self._saves_aside()):
            return super().save_predicted_images(save_path, frame)
        if not self._saving:
            self._saving = self._closing.enter_context(contextlib.closing(_Saving()))
            self._closing.callback(setattr, self, "_saving", None)
        stored = vars(self)["plotted_img"]
        picture = stored if isinstance(stored, Drawing) else stored.copy().view
        if self.video_codec:
            if self.args.save_frames:
                (folder := self.save_dir / f"{save_path.stem}_frames").mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(folder / f"{save_path.stem}_{frame}.jpg"), picture())
            return self._encode(save_path.with_suffix(".mp4"), self._saving.drawing.submit(picture).result)
        twin = copy.copy(self)
        twin.args, twin.dataset, twin.vid_writer = copy.copy(self.args), copy.copy(self.dataset), self._saving.writers
        drawn = self._saving.drawing.submit(picture)
        return self._saving.writing.call(twin._save_as_ultralytics_does, drawn, save_path, frame)

    def _saves_aside(self) -> bool:
        is_video = self.args.save and self.dataset.mode != "image"
        may = self._may_replace if self.video_codec else self._may_work_ahead
        return is_video and (self._saving is not None or (not self.args.save_frames and may(Part.SAVING)))

    def _save_as_ultralytics_does(self, drawn: Future[np.ndarray], save_path: Path, frame: int | None) -> None:
        self.plotted_img = drawn.result()
        super().save_predicted_images(save_path, frame)

    def _encode(self, path: Path, picture: Callable[[], np.ndarray]) -> None:
        assert self._saving
        result, dataset, videos = self._written, self.dataset, self._saving.videos
        is_live = dataset.mode == "stream"
        rate = dataset.fps[dataset.sources.index(result.path)] if hasattr(dataset, "sources") else dataset.fps
        rate = rate if 0 < rate < math.inf else USUAL_RATE
        if path not in videos:
            if os.path.realpath(path) in map(os.path.realpath, getattr(dataset, "files", ()) if path.exists() else ()):
                raise ValueError(f"the video would replace its source, {path}; give another project or name")
            if not is_live:
                self._saving.end_videos()
            budget_bytes = dataset.reader.budget_bytes // 2 if hasattr(dataset, "reader") else default_budget(None)
            frame_bytes, period_seconds = 3 * math.prod(result.orig_shape), self.args.vid_stride / rate
            encoding = Encoding(path, str(self.video_codec), period_seconds, frame_bytes, budget_bytes, is_live)
            is_arriving = isinstance(dataset, Cameras) and math.isinf(
                dataset.frames[dataset.sources.index(result.path)]
            )
            videos[path] = _Video(encoding, Pace(is_recording=not is_arriving))
        encoding, pace = videos[path]
        if result.timestamp is None:  # Ultralytics' own loader gives no times.
            seconds = encoding.count * self.args.vid_stride / rate
        else:
            seconds = pace.seconds_of(result.frame_number, result.timestamp, rate) if is_live else result.timestamp
        encoding.add(seconds, picture)


class _Saving:
    """The threads and the open files of one source."""

    def __init__(self) -> None:
        self.drawing, self.writing = ThreadPoolExecutor(DRAWING_THREADS, "yolo_dali drawing"), InOrder(WAITING_FRAMES)
        self.writers: dict[Path, cv2.VideoWriter] = {}
        self.videos: dict[Path, _Video] = {}
        self._ended: deque[Encoding] = deque()

    def end_videos(self) -> None:
        while self.videos:
            self._ended.append(self.videos.popitem()[1].encoding)
        while len(self._ended) > MAX_ENDED_VIDEOS:
            self._ended.popleft().close()

    def close(self) -> None:
        with self.drawing, contextlib.ExitStack() as closing:
            for encoding in (*self._ended, *(video.encoding for video in self.videos.values())):
                closing.callback(encoding.close)
            try:
                self.writing.close()
            finally:
                for writer in self.writers.values():
                    writer.release()
