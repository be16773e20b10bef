"""Hands each camera's frames to its own tracker, with no more pixels than that reads."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from yolo_dali.ahead.lookahead import pays_on
from yolo_dali.ultralytics import motion
from yolo_dali.ultralytics.cameras import Cameras
from yolo_dali.ultralytics.dataset import Dataset
from yolo_dali.ultralytics.parts import Part, Parts, is_stock
from yolo_dali.ultralytics.results import without_fetching

START, TRACKING = "on_predict_start", "on_predict_postprocess_end"
OPENMP = ThreadpoolController().select(user_api="openmp")  # A limit holds only for the thread that sets it.


class Tracking(Parts):
    trackers: list[Any]
    vid_path: list[Any]

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, **settings: Any) -> Any:
        """Keeps the boxes on the host where only Ultralytics' tracker sees them, so that none of its steps waits."""
        if not settings:  # A tracker's second call, with another `iou`, has to get the same.
            self._keeps_boxes_on_host = (
                self._tracks()
                and self._reads_pixels_only_for_motion()
                and not self._has_users_callback(TRACKING)
                and self._is_stock("postprocess", "_orig_postprocess")
            )
        return super().postprocess(preds, img, orig_imgs, **settings)

    def run_callbacks(self, event: str) -> None:
        if event != TRACKING or not self._tracks():
            super().run_callbacks(event)
        else:
            self._track()
        if event == START and self._tracks():
            gmc = getattr(self.trackers[0], "gmc", None)
            is_foreseeable = gmc and gmc.method == motion.METHOD and self._reads_pixels_only_for_motion()
            if is_foreseeable and self._may_work_ahead(Part.TRACKING):
                self.dataset.foresee = self._closing.enter_context(contextlib.closing(motion.Motions(gmc))).start

    def _tracks(self) -> bool:
        return self.args.mode == "track" and isinstance(self.dataset, Dataset | Cameras) and hasattr(self, "trackers")

    def _track(self) -> None:
        with contextlib.ExitStack() as arranged:
            if isinstance(self.dataset, Cameras):
                arranged.enter_context(self._trackers_lined_up())
            if self._reads_pixels_only_for_motion():
                arranged.enter_context(self._motions_foreseen())
                if not self._has_users_callback(TRACKING):
                    arranged.enter_context(without_fetching(self.results))
            if self._keeps_boxes_on_host and pays_on(self.model.device):
                # torch would wake all its threads for the default tracker's `max` over a few boxes, and wait for them.
                arranged.enter_context(OPENMP.limit(limits=1))
            super().run_callbacks(TRACKING)
        for result in self.results if self._keeps_boxes_on_host else ():
            if result.boxes is not None:
                result.boxes = result.boxes.to(self.device)
        self._keeps_boxes_on_host = False

    def _reads_pixels_only_for_motion(self) -> bool:
        """Tells whether the trackers are Ultralytics' own, and do not recognise objects by their looks."""
        return all(map(_is_plain, self.trackers)) and self._may_replace(Part.TRACKING)

    @contextlib.contextmanager
    def _motions_foreseen(self) -> Iterator[None]:
        gmcs = [tracker.gmc for tracker in self.trackers if hasattr(tracker, "gmc")]
        for gmc in gmcs:
            gmc.apply = functools.partial(motion.apply, gmc, self.batch[1])
        try:
            yield
        finally:
            for gmc in gmcs:
                vars(gmc).pop("apply", None)
            for original in self.batch[1]:
                original.motion = None

    @contextlib.contextmanager
    def _trackers_lined_up(self) -> Iterator[None]:
        """Ultralytics gives row i to tracker i, so the trackers line up with the cameras that are in this batch."""
        rows, trackers, last_paths = self.dataset.rows, self.trackers, self.vid_path
        self.trackers, self.vid_path = [trackers[camera] for camera in rows], [last_paths[camera] for camera in rows]
        for camera, result in zip(rows, self.results, strict=True):
            has_changed_size = self.dataset.shapes.setdefault(camera, result.orig_shape) != result.orig_shape
            self.dataset.shapes[camera] = result.orig_shape
            if has_changed_size and (gmc := getattr(trackers[camera], "gmc", None)):
                gmc.reset_params()  # It would compare every later frame with the last of the old size, and fail.
        try:
            yield
        finally:
            for row, camera in enumerate(rows):
                trackers[camera], last_paths[camera] = self.trackers[row], self.vid_path[row]
            self.trackers, self.vid_path = trackers, last_paths


def _is_plain(tracker: Any) -> bool:
    methods = [tracker.update, *([tracker.gmc.apply] if hasattr(tracker, "gmc") else [])]
    is_their_class = type(tracker).__module__.startswith("ultralytics.")
    return is_their_class and all(map(is_stock, methods)) and getattr(tracker, "encoder", None) is None
