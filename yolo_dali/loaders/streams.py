"""`LoadStreams`: the newest frame of each camera, as one batch."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import cv2
import numpy as np
import torch

from yolo_dali.live.address import StreamSources, named, parse_source, parse_sources
from yolo_dali.live.fleet import Fleet, OnError
from yolo_dali.live.mailbox import CameraState, Mailbox, Slot, View
from yolo_dali.loaders import base
from yolo_dali.loaders.base import Device, FallbackError, Loader, Output, Size, Transforms
from yolo_dali.loaders.batch import Batch, scaled
from yolo_dali.loaders.frame import Frame
from yolo_dali.loaders.stacker import Stacker
from yolo_dali.render.geometry import Cropping, Crops, Geometry
from yolo_dali.runtime import arguments
from yolo_dali.runtime.forks import leak_at_fork
from yolo_dali.runtime.threads import Stopped, ThreadGroup
from yolo_dali.sources.finding import PathLike

KEY_POLL_SECONDS = 0.1
START_PATIENCE_SECONDS, CLOSE_PATIENCE_SECONDS = 2.0, 0.5

Include = Literal["fresh", "live", "all"]


def _of_each_camera(field: str) -> Any:
    """Makes a property for one of YOLOv5's lists. Programs also assign to those, such as to name output files."""

    def read(loader: LoadStreams) -> list[Any]:
        return [getattr(slot, field) for slot in loader._fleet.slots]

    def write(loader: LoadStreams, values: Sequence[Any]) -> None:
        for slot, value in zip(loader._fleet.slots, values, strict=True):
            setattr(slot, field, value)

    return property(read, write)


class LoadStreams(Loader):
    """Iterates over live sources as YOLOv5's `LoadStreams` does, and reconnects to those that drop.

    Each item is `(names, im, im0s, None, "")`, with the latest frame of each camera: `im` is RGB (N, 3, H, W).
    `cameras` tells how each is doing. `close()`, `with`, or dropping the loader disconnects.

        for batch in LoadStreams({"door": "rtsp://door.local/live"}).batches(): ...

    Args:
        sources: A URL, camera number or video file; a list of those, a file that lists them, or {name: source}.
        img_size: The size of the letterbox: a number or [height, width].
        stride: The model's stride.
        auto: Pads only up to a multiple of `stride`, if all cameras then have one shape.
        transforms: A function of each BGR array. Its results, stacked, replace `im`.
        vid_stride: Takes every n-th frame.
        device: The GPU or CPU, spelt as for `LoadImages`. None takes a GPU if there is one.
        output: "numpy" gives arrays. "torch" gives `im` as a tensor on the device, and `im0s` as `Frame`s.
        fallback: With False, a camera that the GPU cannot decode exactly raises `FallbackError`.
        buffer: Gives every frame in order, through a queue of 64 for each camera, and not only the latest.
        timeout: The seconds without video after which a camera is reconnected.
        on_error: For a camera that is down at the start, "raise" raises `AssertionError`, and "retry" keeps trying.
            "skip" also goes on without a file that cannot be opened or has ended.
        interval: Takes each camera's first frame of each span of so many seconds, in place of `vid_stride`.
    """

    mode = "stream"
    sources, fps, frames = _of_each_camera("name"), _of_each_camera("fps"), _of_each_camera("frames")

    def __init__(
        self,
        sources: StreamSources = "file.streams",
        img_size: Size = 640,
        stride: int = 32,
        auto: bool = True,
        transforms: Transforms = None,
        vid_stride: int = 1,
        *,
        device: Device = None,
        output: Output = "numpy",
        fallback: bool = True,
        buffer: bool = False,
        timeout: float = 10.0,
        on_error: OnError = "raise",
        interval: float | None = None,
    ) -> None:
        self.vid_stride, interval = arguments.stride_or_interval(vid_stride, interval)
        timeout = arguments.seconds("timeout", timeout)
        arguments.choice("on_error", on_error, "raise", "retry", "skip")
        super().__init__(img_size, stride, auto, transforms, device, output, fallback)
        addresses = parse_sources(sources)
        self.count = -1
        self._has_windows = True
        self._epoch = time.time() - time.monotonic()
        self._stacker = Stacker(self._card, self._fit)
        self._busy = threading.RLock()  # Lets another thread call close().
        mailbox = Mailbox(ThreadGroup(), bool(buffer), outlasts=on_error == "skip", interval_seconds=interval)
        self._fleet = Fleet(mailbox, self._placed(), self.vid_stride, timeout, on_error)
        self._fleet.group.stop_with(self)
        leak_at_fork(self)
        torch.backends.cudnn.benchmark = True  # As in YOLOv5: the batch's shape changes only with the cameras.
        try:
            self._fleet.add(addresses, self._report_fallback_of, START_PATIENCE_SECONDS)
        except BaseException as error:
            self._fleet.group.close(0 if isinstance(error, KeyboardInterrupt) else None)
            raise
        self._shape_for([View(slot, shown, False) for slot in self._fleet.slots if (shown := slot.shown)])

    @property
    def cameras(self) -> list[CameraState]:
        """The state of each camera now."""
        return [slot.state() for slot in self._fleet.slots]

    @property
    def imgs(self) -> list[np.ndarray | None]:
        """Each camera's current frame, if it has had one."""
        return [Frame(shown.picture, self._card).copy() if (shown := s.shown) else None for s in self._fleet.slots]

    def __len__(self) -> int:
        return len(self._fleet.slots)

    def __iter__(self) -> LoadStreams:
        self.count = -1
        return self

    def __next__(self) -> tuple[list[str], Any, list[Any], None, str]:
        self._origin.refuse_if_inherited()
        with self._busy:
            if not (views := self._collect()):
                raise StopIteration
            pictures, stacker = [view.arrival.picture for view in views], self._stacker
            frames = (Frame(picture, self._card) for picture in pictures)
            originals: list[Any] = stacker.originals(pictures) if self._as_arrays else list(frames)
            images: Any
            if self.transforms:
                images = np.stack([self.transforms(np.asarray(original)) for original in originals])
            else:
                rows = [(picture, stacker.geometry(picture)) for picture in pictures]
                images = stacker.array(rows) if self._as_arrays else stacker.tensor(rows)
        base.watch_item(self, [], 0)
        return [view.slot.name for view in views], images, originals, None, ""

    def batches(
        self, dtype: torch.dtype = torch.uint8, *, include: Include = "live", crops: Crops | None = None
    ) -> Iterator[Batch]:
        """Yields a `Batch` whenever some camera has a new frame. Its `paths` are the cameras' names.

        Args:
            dtype: With `torch.float16` or `torch.float32`, values are scaled to 0..1 exactly as detect.py scales them.
            include: "live" takes the latest frame of each connected camera, new or not. "fresh" takes only new frames.
                "all" also takes the last frame of a camera that is down, as the tuples do.
            crops: Boxes, as for `LoadImages.batches`. Where their letterboxes differ in shape, each shape gets a batch.
        """
        arguments.choice("include", include, "fresh", "live", "all")
        self._require_batchable(dtype)
        cropping = None if crops is None else Cropping(crops, self._fit)
        self.count = -1
        rounds = iter(lambda: self._next_batches(dtype, include, cropping), [])
        return (batch for batches in rounds for batch in batches)

    def add(self, source: PathLike | int, *, name: str | None = None) -> str:
        """Starts one more camera, and returns its name: `name`, or one made from the source. Any thread may call it.

        Where `on_error` is "raise", it waits for the first frame. If it raises, the loader is as it was. A name that
        is taken raises `ValueError`, and a closed loader `RuntimeError`.
        """
        self._origin.refuse_if_inherited()
        address = parse_source(source)
        return self._fleet.add([address if name is None else named(address, name)], self._refuse_fallback)[0]

    def remove(self, name: str) -> None:
        """Disconnects the camera of this name, and returns at once. Any thread may call it."""
        self._origin.refuse_if_inherited()
        self._fleet.remove(name)

    def close(self) -> None:
        """Disconnects all cameras, and returns within about half a second."""
        if self._origin.inherited:
            return
        self._fleet.group.close(CLOSE_PATIENCE_SECONDS)
        with self._busy:
            self._fleet.mailbox.discard()
            self._stacker.close()
            self._loop = None

    def __repr__(self) -> str:
        return f"LoadStreams({[slot.shown_address for slot in self._fleet.slots]})"

    def _next_batches(self, dtype: torch.dtype, include: Include, cropping: Cropping | None) -> list[Batch]:
        self._origin.refuse_if_inherited()
        by_shape: dict[tuple[int, int], list[tuple[View, Geometry]]] = {}
        with self._busy:
            for view in self._collect():
                if view.fresh or include == "all" or (include == "live" and view.slot.connected):
                    for geometry in self._geometries(view, cropping):
                        by_shape.setdefault(geometry.output_hw, []).append((view, geometry))
            return [self._batch(rows, dtype) for rows in by_shape.values()]

    def _geometries(self, view: View, cropping: Cropping | None) -> list[Geometry]:
        picture = view.arrival.picture
        if cropping is None:
            return [self._stacker.geometry(picture)]
        cropping.require(picture.format.shown_hw, f"from {view.slot.shown_address}")
        return cropping.of(picture.format.shown_hw)

    def _batch(self, rows: list[tuple[View, Geometry]], dtype: torch.dtype) -> Batch:
        views, original = [view for view, _ in rows], functools.cache(Frame)  # A picture's crops share one.
        return Batch(
            scaled(self._stacker.tensor([(view.arrival.picture, geometry) for view, geometry in rows]), dtype),
            paths=[view.slot.name for view in views],
            frame_numbers=[view.arrival.number for view in views],
            timestamps=[self._epoch + view.arrival.at for view in views],
            geometries=[geometry for _, geometry in rows],
            originals=[original(view.arrival.picture, self._card) for view in views],
            fps=[view.slot.source_fps for view in views],
        )

    def _collect(self) -> list[View]:
        """Waits for something new. When the iteration is over, closes and returns nothing."""
        try:
            while not self._quit_pressed():
                if views := self._fleet.collect(KEY_POLL_SECONDS, self._report_fallback_of):
                    self.count += 1
                    # A machine may set its clock only after it has started. Timestamps never follow it backwards.
                    epoch = time.time() - time.monotonic()
                    self._epoch = epoch if epoch > self._epoch + 1 else self._epoch
                    self._shape_for(views)
                    return views
        except Stopped:
            pass
        except Exception:
            self.close()
            raise
        self.close()
        self._fleet.group.raise_failure()
        return []

    def _shape_for(self, views: list[View]) -> None:
        self.rect = self._stacker.shape_for({view.slot: view.arrival.picture for view in views})
        self.auto = self._fit.auto and self.rect

    def _report_fallback_of(self, slot: Slot) -> None:
        self._report_fallback(slot.shown_address, slot.decoder)

    def _refuse_fallback(self, slot: Slot) -> None:
        """Raises if a new camera needs a forbidden fallback, and leaves the other cameras running."""
        if not self._fallback and slot.decoder.is_fallback:
            raise FallbackError.of(slot.shown_address, slot.decoder)

    def _quit_pressed(self) -> bool:
        try:
            pressed = self._has_windows and cv2.waitKey(1) == ord("q")
        except cv2.error:  # A headless build.
            pressed = self._has_windows = False
        if pressed:
            cv2.destroyAllWindows()
        return pressed
