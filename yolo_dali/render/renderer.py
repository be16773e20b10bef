"""Letterboxes runs of pictures in DALI: with render.cu where they are on the card, and with OpenCV on the host."""

from __future__ import annotations

import functools
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from nvidia.dali.python_function_plugin import current_dali_stream
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined, unused-ignore]

from yolo_dali.device.card import Card
from yolo_dali.render.dali_pipeline import CardStage, Stage
from yolo_dali.render.draw import DrawJob, launches
from yolo_dali.render.geometry import Geometry
from yolo_dali.render.letterbox import letterbox_on_host
from yolo_dali.render.pictures import Pictures, PixelFormat, Pixels

HOST_RUN_BYTES = 24 * 2**20
MAX_IDLE_BYTES = 32 * 2**20

Placed = tuple[Pictures, Geometry]


class Renderer:
    """Any thread may use it. With `uploads`, what is made on the host goes to the card too."""

    def __init__(self, card: Card | None, uploads: bool) -> None:
        self._card, self._uploads = card, uploads
        self._host_stage = Stage(torch.device("cpu"))
        # A small pipeline stays, so that a program that opens photo after photo is fast.
        self._trim = card and card.when_dropped(self, card.keep(CardStage).release, MAX_IDLE_BYTES)

    def letterboxes(self, runs: Sequence[Placed]) -> list[torch.Tensor]:
        """A complete RGB (N, 3, H, W) tensor for each run."""
        on_host, on_card = ([run for run in runs if run[0].on_host == side] for side in (True, False))
        made = iter(_split(self._on_host(on_host), on_host) if on_host else ())
        drawn = iter(_split(draw_on_card(self._card, on_card), on_card) if self._card and on_card else ())
        return [next(made if run[0].on_host else drawn) for run in runs]

    def close(self) -> None:
        self._host_stage.release()
        if self._trim:
            self._trim()

    def _on_host(self, runs: Sequence[Placed]) -> torch.Tensor:
        """All their letterboxes, in one flat tensor."""
        # Threads take turns at DALI, so all that is slow comes first: the resize, and faulting in fresh pages.
        frames = [(image, geometry) for pictures, geometry in runs for image in pictures.arrays]
        sizes_hw = [geometry.output_hw for _, geometry in frames]
        boxed, images = (np.empty(3 * sum(map(math.prod, sizes_hw)), np.uint8) for _ in range(2))
        for (image, geometry), place in zip(frames, _places(boxed, sizes_hw), strict=True):
            letterbox_on_host(image, geometry, out=place)
        images[:: mmap.PAGESIZE] = 0
        with self._host_stage.running(boxed, functools.partial(_to_planar_rgb, images, sizes_hw)):
            pass
        if not (self._card and self._uploads):
            return torch.from_numpy(images)
        with self._card.working():
            return self._card.upload(torch.from_numpy(images))


def _places(flat: Pixels, sizes_hw: Sequence[tuple[int, int]]) -> Iterator[Pixels]:
    start = 0
    for height, width in sizes_hw:
        yield flat[start : (start := start + 3 * height * width)].reshape(height, width, 3)


def _to_planar_rgb(images: Pixels, sizes_hw: Sequence[tuple[int, int]], sample: Any) -> Any:
    for boxed, place in zip(_places(from_dlpack(sample).numpy(), sizes_hw), _places(images, sizes_hw), strict=True):
        cv2.split(boxed, list(place.reshape(3, *boxed.shape[:2])[::-1]))
    return images[:1].__dlpack__()  # DALI copies what it is given, and nobody would read that.


def draw_on_card(card: Card, runs: Sequence[Placed]) -> torch.Tensor:
    """All their letterboxes in one complete tensor: (N, 3, H, W) if they have one shape, and otherwise flat."""
    groups: list[tuple[int, PixelFormat, Geometry, int]] = []  # Runs that are alike and lie back to back make one job.
    for pictures, geometry in runs:
        address, count = pictures.planes.data_ptr(), len(pictures)
        if groups and groups[-1][1:3] == (pictures.format, geometry):
            start, pixels, _, earlier = groups[-1]
            if start + earlier * pixels.nbytes == address:
                address, count = start, count + groups.pop()[3]
        groups.append((address, pictures.format, geometry, count))
    nbytes = sum(count * 3 * math.prod(geometry.output_hw) for *_, geometry, count in groups)
    first_hw, *other_hw = {geometry.output_hw for *_, geometry, _ in groups}
    shape = (nbytes,) if other_hw else (sum(count for *_, count in groups), 3, *first_hw)
    canvases: list[torch.Tensor] = []

    def draw(sample: Any) -> Any:
        canvases.append(canvas := card.empty(nbytes))  # DALI reads it after this returns.
        output, jobs = canvas.data_ptr(), []
        for address, pixels, geometry, count in groups:
            jobs.append(DrawJob(address, output, pixels, geometry, count, planar_rgb=True))
            output += count * 3 * math.prod(geometry.output_hw)
        card.launch(launches(jobs), current_dali_stream())
        return to_dlpack(canvas)

    with card.working():
        stage, planes = card.keep(CardStage), runs[0][0].planes  # The kernel finds the others where they lie.
        images = card.empty(*shape)
        # Flat, since DALI wants one rank throughout. And a plain capsule: torch's own export would synchronise.
        with stage.running(to_dlpack(planes.view(-1)), draw, stage.stream.handle) as outputs:
            stage.peak_bytes = max(stage.peak_bytes, planes.untyped_storage().nbytes(), images.nbytes)
            stage.stream.copy_from_dali(images.data_ptr(), outputs)
            stage.stream.wait()
    return images


def _split(images: torch.Tensor, runs: Sequence[Placed]) -> list[torch.Tensor]:
    if images.ndim > 1:
        return [images] if len(runs) == 1 else list(images.split([len(pictures) for pictures, _ in runs]))
    shapes = [(len(pictures), 3, *geometry.output_hw) for pictures, geometry in runs]
    return [part.view(shape) for part, shape in zip(images.split(list(map(math.prod, shapes))), shapes, strict=True)]


def stack(parts: Sequence[torch.Tensor], card: Card | None) -> torch.Tensor:
    """Copies runs of letterboxes into memory that belongs to the caller, on the caller's stream."""
    if card is None:  # torch would copy on threads that then spin, and take cores from the decoders.
        return torch.from_numpy(np.concatenate([part.numpy() for part in parts]))
    for part in {part.untyped_storage().data_ptr(): part for part in parts}.values():
        card.lend(part)
    return torch.cat(list(parts))
