"""A tracker's estimates of the camera's motion, made on a pool by Ultralytics' own code."""

import copy
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from yolo_dali.loaders.frame import Frame
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.ultralytics.results import Original

METHOD = "sparseOptFlow"  # The others also take the detections, or build on more than the last frame.
STRETCH_FRAMES = 4  # Each stretch has to look at the frame before it too.

State = dict[str, Any]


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


def apply(gmc: Any, originals: Sequence[Original], picture: Any, *more: Any, **settings: Any) -> np.ndarray:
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
