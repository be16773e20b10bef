"""Letterboxes runs of pictures in DALI: with render.cu where they are on the card, and with OpenCV on the host."""

from __future__ import annotations

import functools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from nvidia.dali.python_function_plugin import current_dali_stream
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined, unused-ignore]

from yolo_dali.device.card import Card
from yolo_dali.pipeline.stage import CardStage, Stage
from yolo_dali.render.draw import DrawJob, launches
from yolo_dali.render.geometry import Geometry
from yolo_dali.render.letterbox import letterbox_on_host
from yolo_dali.render.pictures import Pictures, PixelFormat, Pixels

MAX_HOST_RUN_FRAMES, HOST_RUN_BYTES = 16, 24 * 2**20
MAX_IDLE_BYTES = 32 * 2**20

Placed = tuple[Pictures, Geometry]


class Renderer:
    """Any thread may use it. With `uploads`, what is made on the host goes to the card too."""

    def __init__(self, card: Card | None, uploads: bool) -> None:
        self._card, self._uploads = card, uploads
        self._host_stage = Stage(torch.device("cpu"), MAX_HOST_RUN_FRAMES)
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
        boxed = [letterbox_on_host(image, geometry) for pictures, geometry in runs for image in pictures.arrays]
        ends = np.cumsum([image.size for image in boxed])
        (images := np.empty(ends[-1], np.uint8))[:: mmap.PAGESIZE] = 0
        places = np.split(images, ends[:-1])
        for start in range(0, len(boxed), MAX_HOST_RUN_FRAMES):
            part = slice(start, start + MAX_HOST_RUN_FRAMES)
            with self._host_stage.running(boxed[part], functools.partial(_to_planar_rgb, places[part])):
                pass
        if not (self._card and self._uploads):
            return torch.from_numpy(images)
        with self._card.working():
            return self._card.upload(torch.from_numpy(images))


def _to_planar_rgb(places: Sequence[Pixels], samples: list[Any]) -> list[Any]:
    for place, sample in zip(places, samples, strict=True):
        image = from_dlpack(sample).numpy()
        cv2.split(image, list(place.reshape(3, *image.shape[:2])[::-1]))
    return [place[:1].__dlpack__() for place in places]  # DALI copies what it is given, and nobody would read that.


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

    def draw(samples: list[Any]) -> list[Any]:
        canvases.append(canvas := card.empty(nbytes))  # DALI reads it after this returns.
        output, jobs = canvas.data_ptr(), []
        for address, pixels, geometry, count in groups:
            jobs.append(DrawJob(address, output, pixels, geometry, count, planar_rgb=True))
            output += count * 3 * math.prod(geometry.output_hw)
        card.launch(launches(jobs), current_dali_stream())
        return [to_dlpack(canvas)]

    with card.working():
        stage, planes = card.keep(CardStage), runs[0][0].planes  # The kernel finds the others where they lie.
        images = card.empty(*shape)
        # Flat, since DALI wants one rank throughout. And a plain capsule: torch's own export would synchronise.
        with stage.running([to_dlpack(planes.view(-1))], draw, stage.stream.handle) as outputs:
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
