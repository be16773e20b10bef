"""Turns decoded runs into what the caller asked for: letterboxes on the decoding thread, and arrays on the host."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from yolo_dali.decoders.events import Decoded, Rendered
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.device.card import Card, PinnedBlocks
from yolo_dali.render.draw import DrawJob, launches
from yolo_dali.render.geometry import Cropping, Fit, Geometry, unchanged
from yolo_dali.render.pictures import Pictures, PixelFormat
from yolo_dali.render.placement import upload
from yolo_dali.render.renderer import Placed, Renderer
from yolo_dali.runtime import core
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.runtime.threads import ThreadGroup, promptly

MAX_THREADS = 6  # One core copies about a thousand frames of 1080p a second.
PART_BYTES = 16 * 2**20

Downloadable = torch.Tensor | Pictures  # Letterboxes, or the pictures whose BGR is wanted.

_scatter = core.function("scatter", None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, waits=True)


class _Part(NamedTuple):
    run: Downloadable
    start: int
    arrays: list[np.ndarray]


class Download:
    """Copies runs into arrays, for one thread at a time. The arrays are complete after `wait`.

    They are never pinned memory: an upload from that would go on after the caller had changed or dropped the array.
    """

    def __init__(self, card: Card) -> None:
        self._card, self._group = card, ThreadGroup()
        self._spare = {kind: SpareFrames() for kind in (torch.Tensor, Pictures)}
        self._copying: list[Future[None]] = []
        with card.working():
            self._scratches = [card.empty(0)] * min(usable_cores(), MAX_THREADS)  # One for each thread.

    def make_room(self, pictures: Pictures) -> None:
        """Reserves GPU memory to convert them in. A decoding thread does it, since only that can still fall back."""
        starts, nbytes = _starts(pictures), math.prod(_shape(pictures))
        for thread in range(min(len(starts), len(self._scratches))):
            self._scratch(thread, min(starts.step, len(pictures)) * nbytes)

    def start(self, runs: Sequence[Downloadable]) -> list[np.ndarray]:
        """Starts the download, and returns an array for each frame of each run."""
        self.wait()
        parts = [part for run in runs for part in self._parts(run)]
        arrays = [array for part in parts for array in part.arrays]
        threads = min(len(parts), len(self._scratches), math.ceil(sum(array.nbytes for array in arrays) / PART_BYTES))
        if threads == 1:
            self._bring(0, parts)
        else:
            bring_promptly = promptly()(self._bring)
            for thread in range(threads):
                self._copying.append(self._group.spawn("download", bring_promptly, thread, parts[thread::threads]))
        return arrays

    def wait(self) -> None:
        wait(self._copying)
        copying, self._copying = self._copying, []
        for each in copying:
            each.result()

    def close(self) -> None:
        self._group.close()

    def _parts(self, run: Downloadable) -> Iterator[_Part]:
        arrays, starts = [self._spare[type(run)].empty(_shape(run)) for _ in range(len(run))], _starts(run)
        return (_Part(run, start, arrays[start : start + starts.step]) for start in starts)

    def _scratch(self, thread: int, nbytes: int) -> torch.Tensor:
        if (scratch := self._scratches[thread]).numel() < nbytes:
            with self._card.working():
                self._scratches[thread] = scratch = self._card.empty(nbytes)
        return scratch

    def _bring(self, thread: int, parts: Sequence[_Part]) -> None:
        with self._card.working():
            for part in parts:
                _bring(self._card, part, functools.partial(self._scratch, thread))


def original(card: Card, pictures: Pictures, index: int) -> np.ndarray:
    """Downloads one picture as BGR. Any thread may ask, and it waits for none of the caller's work on the GPU."""
    array = np.empty(_shape(pictures), np.uint8)
    with card.working():
        _bring(card, _Part(pictures, index, [array]), card.empty)
    return array


def _bring(card: Card, part: _Part, scratch_of: Callable[[int], torch.Tensor]) -> None:
    (run, start, arrays), stream = part, card.thread_stream()
    count, nbytes = len(arrays), arrays[0].nbytes
    staging = card.keep(PinnedBlocks).array(count * nbytes)
    if isinstance(run, Pictures):
        scratch, pixels = scratch_of(staging.nbytes), run.format
        source, address = run.planes.data_ptr() + start * pixels.nbytes, scratch.data_ptr()
        card.launch(launches([DrawJob(source, address, pixels, unchanged(pixels.shown_hw), count)]), stream.handle)
    else:
        address = run.data_ptr() + start * nbytes
    stream.copy(staging.ctypes.data, address, staging.nbytes)
    stream.wait()
    _scatter((ctypes.c_void_p * count)(*(array.ctypes.data for array in arrays)), count, staging.ctypes.data, nbytes)


def _shape(run: Downloadable) -> tuple[int, ...]:
    return (*run.format.shown_hw, 3) if isinstance(run, Pictures) else tuple(run.shape[1:])


def _starts(run: Downloadable) -> range:
    return range(0, len(run), max(PART_BYTES // math.prod(_shape(run)), 1))


class Outputs(NamedTuple):
    """What to make of each picture."""

    fit: Fit
    letterbox: bool = True
    originals: bool = True
    arrays: bool = False
    cropping: Cropping | None = None
    in_order: bool = True  # Otherwise, a still image may come early, in a run of its like.


class Finisher:
    def __init__(self, outputs: Outputs, card: Card | None) -> None:
        self.outputs, self.renderer = outputs, Renderer(card)
        self._download = Download(card) if card and outputs.arrays else None
        # The host's pictures go to this GPU. Arrays, and the input of `transforms`, would only have to come back.
        self.upload_card = card if outputs.letterbox and not outputs.arrays else None

    def letterbox_bytes(self, pixels: PixelFormat) -> int:
        return 3 * sum(math.prod(each.output_hw) for each in self._geometries(pixels)) * self.outputs.letterbox

    def kept_bytes(self, pixels: PixelFormat) -> int:
        """Returns the memory that one frame takes while it waits for the caller."""
        return self.letterbox_bytes(pixels) + pixels.nbytes * self.outputs.originals

    def finish(self, runs: Sequence[Decoded]) -> list[Rendered]:
        """Makes the runs' letterboxes. Pictures on the host go to the GPU for that, unless the GPU refuses."""
        if self.upload_card and any(run.pictures.on_host for run in runs):
            with contextlib.suppress(NotExact):
                moved = upload(self.upload_card, [run.pictures for run in runs])
                return self._finish([replace(run, pictures=own) for run, own in zip(runs, moved, strict=True)])
        return self._finish(runs)

    def in_parts(self, run: Decoded, most_bytes: int) -> Iterator[Rendered]:
        """Finishes a video's run a few frames at a time, where its letterboxes are too large to make at once."""
        step = max(most_bytes // max(self.letterbox_bytes(run.pictures.format), 1), 1)
        for start in range(0, len(run.positions), step):
            part = slice(start, start + step)
            pictures = Pictures(run.pictures.format, run.pictures.data[part])
            yield self.finish([Decoded(run.file, pictures, run.positions[part])])[0]

    def start_arrays(self, run: Rendered) -> None:
        """Starts the download, if arrays are wanted. Runs that are still queued thus take no memory on the host."""
        if not (self.outputs.arrays and run.pictures):
            return
        images: Sequence[object] | None
        if self._download and not run.pictures.on_host:
            arrays = self._download.start([run.pictures] if run.images is None else [run.pictures, run.images])
            originals, images = arrays[: len(run.pictures)], arrays[len(run.pictures) :]
        else:
            originals, images = list(run.pictures.arrays), None if run.images is None else list(run.images.numpy())
        run.arrays = list(zip(images or [None] * len(originals), originals, strict=True))
        run.pictures = None  # The letterboxes stay, for a model that runs ahead.

    def wait_for_arrays(self) -> None:
        if self._download:
            self._download.wait()

    def close(self) -> None:
        if self._download:
            self._download.close()
        self._download = None
        self.renderer.close()

    def _finish(self, runs: Sequence[Decoded]) -> list[Rendered]:
        placed = [(run.pictures, geometry) for run in runs for geometry in self._geometries(run.pictures.format)]
        images = self.renderer.letterboxes(placed, uploads=not self.outputs.arrays) if self.outputs.letterbox else {}
        for run in runs:
            if self._download and not run.pictures.on_host:
                self._download.make_room(run.pictures)
        return [self._rendered(run, images) for run in runs]

    def _geometries(self, pixels: PixelFormat) -> list[Geometry]:
        cropping = self.outputs.cropping
        return cropping.of(pixels.shown_hw) if cropping else [self.outputs.fit.place(pixels.shown_hw)]

    def _rendered(self, run: Decoded, images: dict[Placed, torch.Tensor]) -> Rendered:
        pixels, kept = run.pictures.format, run.pictures if self.outputs.originals else None
        each = [
            Rendered(run.file, run.positions, geometry, images.get((run.pictures, geometry)), kept, files=run.files)
            for geometry in self._geometries(pixels)
        ]
        if self.outputs.cropping:
            whole = self.outputs.fit.place(pixels.shown_hw)
            return Rendered(run.file, run.positions, whole, None, kept, crops=each, files=run.files)
        return each[0]
