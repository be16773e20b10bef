"""`LoadStreams`: the newest frame of each camera, as one batch."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
import torch

from yolo_dali import arguments
from yolo_dali.forks import leak_at_fork
from yolo_dali.live.address import StreamSources, parse_sources
from yolo_dali.live.camera import Camera
from yolo_dali.live.mailbox import CameraState, Mailbox
from yolo_dali.loaders.base import Device, Loader, Output, Size, Transforms
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.download import Download
from yolo_dali.pipeline.renderer import Renderer, draw_on_card, stack
from yolo_dali.render.geometry import Geometry
from yolo_dali.render.pictures import Pictures, Pixels
from yolo_dali.threads import Crew, Stopped

UNFIT_FOR_FILE_NAMES = re.compile("[|@#!¡·$€%&()=?¿^*;:,¨´><+]")  # noqa: RUF001
KEY_POLL_SECONDS = 0.1
CLOSE_PATIENCE_SECONDS = 0.5


class LoadStreams(Loader):
    """Iterates over live sources as YOLOv5's `LoadStreams` does, and reconnects to those that drop.

    Each item is `(names, im, im0s, None, "")`. docs/streams.md describes the rest.
    """

    mode = "stream"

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
    ) -> None:
        self.vid_stride = arguments.whole("vid_stride", vid_stride)
        timeout = arguments.seconds("timeout", timeout)
        super().__init__(img_size, stride, auto, transforms, device, output, fallback)
        addresses = parse_sources(sources)
        self._shown = [address.shown for address in addresses]
        self.sources = _distinct([UNFIT_FOR_FILE_NAMES.sub("_", shown) for shown in self._shown])
        self.count = -1
        self._has_windows = True
        self._renderer = Renderer(self._card, uploads=not self._as_arrays)
        self._download = Download(self._card) if self._card and self._as_arrays else None
        self._host_letterboxes: dict[Pictures, torch.Tensor] = {}
        self._busy = threading.RLock()  # Lets another thread call close().
        self._crew = Crew()
        self._mailbox = Mailbox(self._crew, len(addresses), bool(buffer))
        self._crew.stop_with(self)
        leak_at_fork(self)
        torch.backends.cudnn.benchmark = True  # As in YOLOv5: the batch's shape never changes.

        try:
            for address, slot in zip(addresses, self._mailbox.slots, strict=True):
                self._crew.spawn(Camera(address, self._mailbox, slot, self._placed(), self.vid_stride, timeout).run)
            self._mailbox.wait_for_start()
            self._check_cameras()
        except BaseException as error:
            self._crew.close(0 if isinstance(error, KeyboardInterrupt) else None)
            raise
        self.fps = [slot.fps for slot in self._mailbox.slots]
        self.frames = [slot.frames for slot in self._mailbox.slots]
        shapes = {self._fit.place(picture.format.shown_hw).output_hw for picture in self._pictures()}
        self.rect = len(shapes) == 1
        self.auto = auto and self.rect
        self._fit = self._fit._replace(auto=bool(self.auto))
        self._batch_hw = shapes.pop() if self.rect else self._fit.target_hw

    @property
    def cameras(self) -> list[CameraState]:
        """The state of each camera now."""
        return [slot.state(name) for slot, name in zip(self._mailbox.slots, self.sources, strict=True)]

    @property
    def imgs(self) -> list[Pixels]:
        """Each camera's current frame."""
        return [Frame(picture, self._card).copy() for picture in self._pictures()]

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> LoadStreams:
        self.count = -1
        return self

    def __next__(self) -> tuple[list[str], Any, list[Any], None, str]:
        self._refuse_if_inherited()
        with self._busy:
            pictures = self._collect()
            if not pictures:
                self.close()
                raise StopIteration
            self.count += 1
            originals = self._arrays(pictures) if self._as_arrays else [Frame(p, self._card) for p in pictures]
            if self.transforms:
                images = np.stack([self.transforms(np.asarray(original)) for original in originals])
            else:
                images = self._letterboxed(pictures)
        return list(self.sources), images, originals, None, ""

    def close(self) -> None:
        """Disconnects, and returns promptly."""
        if self._crew.inherited:
            return
        self._crew.close(CLOSE_PATIENCE_SECONDS)
        with self._busy:
            self._mailbox.discard()
            self._host_letterboxes, self._download = {}, None
            self._renderer.close()

    def __repr__(self) -> str:
        return f"LoadStreams({self._shown})"

    def _collect(self) -> list[Pictures]:
        """Waits for something new. Returns nothing when the iteration is over."""
        try:
            while not self._quit_pressed():
                collected = self._mailbox.collect(KEY_POLL_SECONDS)
                self._check_cameras()
                if collected:
                    return self._pictures()
                if self._mailbox.is_over():
                    break
        except Stopped:
            pass
        return []

    def _pictures(self) -> list[Pictures]:
        return [shown.picture for slot in self._mailbox.slots if (shown := slot.shown)]

    def _check_cameras(self) -> None:
        for slot in self._mailbox.slots:
            if slot.failure:
                raise slot.failure
        for slot, shown in zip(self._mailbox.slots, self._shown, strict=True):
            self._own_up(shown, slot.decoder)

    def _arrays(self, pictures: list[Pictures]) -> list[Any]:
        downloaded = self._downloaded(Download.originals, [picture for picture in pictures if not picture.on_host])
        return [picture.arrays[0].copy() if picture.on_host else next(downloaded) for picture in pictures]

    def _downloaded(self, start: Callable[[Download, list[Any]], list[Pixels]], runs: list[Any]) -> Iterator[Pixels]:
        if not (self._download and runs):
            return iter(())
        arrays = start(self._download, runs)
        self._download.wait()
        return iter(arrays)

    def _letterboxed(self, pictures: list[Pictures]) -> Any:
        """The card draws unchanged pictures again, which costs less than a tensor for each camera would."""
        kept = self._host_letterboxes = {p: self._host_letterbox(p) for p in pictures if p.on_host}
        on_card = [(p, self._geometry(p)) for p in pictures if not p.on_host]
        drawn = [draw_on_card(self._card, on_card)] if self._card and on_card else []
        if self._as_arrays:
            downloaded = self._downloaded(Download.images, drawn)
            return np.stack([kept[p].numpy()[0] if p.on_host else next(downloaded) for p in pictures])
        if not kept:
            return stack(drawn, self._card)
        rows = (row for images in drawn for row in images.split(1))
        return stack([kept[p] if p.on_host else next(rows) for p in pictures], self._card)

    def _host_letterbox(self, picture: Pictures) -> torch.Tensor:
        if picture in self._host_letterboxes:
            return self._host_letterboxes[picture]
        return self._renderer.letterboxes([(picture, self._geometry(picture))])[0]

    def _geometry(self, picture: Pictures) -> Geometry:
        """A camera that returns at another size is centred in the batch's shape, as `scale_boxes` assumes."""
        geometry = self._fit.place(picture.format.shown_hw)
        if geometry.output_hw == self._batch_hw:
            return geometry
        return self._fit._replace(target_hw=self._batch_hw, auto=False).place(picture.format.shown_hw)

    def _quit_pressed(self) -> bool:
        try:
            pressed = self._has_windows and cv2.waitKey(1) == ord("q")
        except cv2.error:  # A headless build.
            pressed = self._has_windows = False
        if pressed:
            cv2.destroyAllWindows()
        return pressed


def _distinct(names: list[str]) -> list[str]:
    """Numbers the repeats, ahead of any suffix: detect.py names its files after the stem."""
    distinct: list[str] = []
    for name in names:
        (stem, suffix), candidate, copy = os.path.splitext(name), name, 1
        while candidate in distinct:
            copy += 1
            candidate = f"{stem}_{copy}{suffix}"
        distinct.append(candidate)
    return distinct
