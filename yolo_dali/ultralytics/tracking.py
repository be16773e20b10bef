"""Hands each camera's frames to its own tracker, and has a pool estimate the camera's motion with Ultralytics' code."""

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from yolo_dali.ahead.lookahead import pays_on
from yolo_dali.loaders.frame import Frame
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.ultralytics.cameras import Cameras
from yolo_dali.ultralytics.dataset import Dataset
from yolo_dali.ultralytics.parts import Part, Parts, is_stock
from yolo_dali.ultralytics.results import Original, without_fetching

METHOD = "sparseOptFlow"  # The others also take the detections, or build on more than the last frame.
STRETCH_FRAMES = 4  # Each stretch has to look at the frame before it too.

State = dict[str, Any]
START, TRACKING = "on_predict_start", "on_predict_postprocess_end"
OPENMP = ThreadpoolController().select(user_api="openmp")  # A limit holds only for the thread that sets it.


class Estimate(NamedTuple):
    """What `GMC.apply` returned for a frame, and its attributes before and after."""

    before: State
    warp: np.ndarray
    after: State


class Foreseen(NamedTuple):
    frame: Frame
    steps: Future[list[Estimate]]
    index: int  # type: ignore[assignment]


class _Following:
    """Mixed into a GMC that lacks its state, and waits for the previous frame's estimate only when it reads that.

    Most of an estimate is finding the frame's own features, which comes first, and so overlaps the previous one.
    """

    def __getattr__(self, name: str) -> Any:
        if earlier_state := vars(self).pop("_earlier_state", None):
            vars(self).update(earlier_state() | vars(self))
        return object.__getattribute__(self, name)


class Motions:
    """One thread at a time may start estimates, while another takes them."""

    def __init__(self, gmc: Any) -> None:
        self._fresh = copy.deepcopy(gmc)
        self._fresh.reset_params()
        self._following = type("Following", (_Following, type(gmc)), {})
        self._pool = ThreadPoolExecutor(usable_cores(), "yolo_dali motion")
        self._latest: dict[Hashable, tuple[str, Foreseen]] = {}

    def start(self, camera: Hashable, path: str, originals: Sequence[Original]) -> None:
        """Starts the estimates for a camera's or a video's next frames, which nobody has seen yet."""
        for at in range(0, len(originals), STRETCH_FRAMES):
            stretch = originals[at : at + STRETCH_FRAMES]
            frames = [frame for original in stretch if (frame := original.unread)]
            last_path, last = self._latest.get(camera, ("", None))
            follows = last and last_path == path and last.frame.shape == frames[0].shape
            steps = self._pool.submit(self._estimate, last if follows else None, frames)
            for index, (original, frame) in enumerate(zip(stretch, frames, strict=True)):
                original.motion = Foreseen(frame, steps, index)
            self._latest[camera] = path, stretch[-1].motion

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._latest.clear()

    def _estimate(self, last: Foreseen | None, frames: Sequence[Frame]) -> list[Estimate]:
        if last and len(frames) == 1:  # Looking at the last frame again would double a lone frame's work.
            return [self._estimate_after(last, frames[0])]
        gmc = copy.deepcopy(self._fresh)
        if last:
            gmc.apply(last.frame.copy())
        return [Estimate(dict(vars(gmc)), gmc.apply(frame.copy()), _frozen_state(gmc)) for frame in frames]

    def _estimate_after(self, last: Foreseen, frame: Frame) -> Estimate:
        def earlier_state() -> State:
            return vars(self._fresh) if last.steps.exception() else last.steps.result()[last.index].after

        gmc: Any = object.__new__(self._following)
        gmc.reset_params()  # On an empty object, this shows which attributes are state, and not settings.
        settings = {name: value for name, value in vars(self._fresh).items() if name not in vars(gmc)}
        gmc.__dict__ = settings | {"_earlier_state": earlier_state}
        warp = gmc.apply(frame.copy())
        return Estimate(earlier_state(), warp, _frozen_state(gmc))


def _frozen_state(gmc: Any) -> State:
    """Returns the state with its arrays made read-only, since both the tracker and the next estimate read them."""
    for value in vars(gmc).values():
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    return dict(vars(gmc))


def apply_foreseen(gmc: Any, originals: Sequence[Original], picture: Any, *more: Any, **settings: Any) -> np.ndarray:
    """Stands in for `gmc.apply`. An estimate is used only if it was made from this picture and from this state."""
    original = next((each for each in originals if each.is_shown_by(picture)), None)
    if original and (foreseen := original.motion):
        original.motion = None
        is_as_decoded = original.unread or np.array_equal(original.fetch(), foreseen.frame.copy())
        if is_as_decoded and not foreseen.steps.exception():
            before, warp, after = foreseen.steps.result()[foreseen.index]
            if all(_are_equal(vars(gmc).get(name), value) for name, value in before.items()):
                vars(gmc).update({name: value for name, value in after.items() if value is not before.get(name)})
                return warp
    return type(gmc).apply(gmc, np.asarray(picture), *more, **settings)


def _are_equal(first: Any, second: Any) -> bool:
    has_arrays = isinstance(first, np.ndarray) or isinstance(second, np.ndarray)
    return first is second or (np.array_equal(first, second) if has_arrays else first == second)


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
            is_foreseeable = gmc and gmc.method == METHOD and self._reads_pixels_only_for_motion()
            if is_foreseeable and self._may_work_ahead(Part.TRACKING):
                self.dataset.foresee = self._closing.enter_context(contextlib.closing(Motions(gmc))).start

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
            gmc.apply = functools.partial(apply_foreseen, gmc, self.batch[1])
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
