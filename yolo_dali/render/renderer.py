"""Makes letterboxes. render.cu or OpenCV converts and resizes the pictures, and DALI pads and permutes them."""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from yolo_dali.device.card import Card
from yolo_dali.render.dali_pipeline import MAX_SAMPLES, Pipelines
from yolo_dali.render.draw import DrawJob, launches
from yolo_dali.render.geometry import Geometry
from yolo_dali.render.letterbox import resized_on_host
from yolo_dali.render.pictures import Pictures

HOST_RUN_BYTES = 24 * 2**20
MAX_IDLE_BYTES = 32 * 2**20

Placed = tuple[Pictures, Geometry]
Group = Sequence[
    Placed
]  # Runs with the same `shapes_of`. They are one DALI sample, since each sample has a fixed cost.


def shapes_of(run: Placed) -> Hashable:
    pictures, geometry = run
    return pictures.on_host, geometry.resized_hw, geometry.output_hw


class Renderer:
    """Makes letterboxes for any thread, as complete uint8 RGB tensors of the shape (N, 3, H, W)."""

    def __init__(self, card: Card | None) -> None:
        self._card, self.host_pipelines = card, Pipelines(torch.device("cpu"))
        # A small pipeline stays, so that a program that opens photo after photo is fast.
        self._trim = card and card.when_dropped(self, card.keep(CardRenderer).release, MAX_IDLE_BYTES)

    def letterboxes(self, runs: Sequence[Placed], uploads: bool) -> dict[Placed, torch.Tensor]:
        """Returns each run's letterboxes. With `uploads`, those that are made on the host go to the GPU too."""
        groups: dict[Hashable, list[Placed]] = defaultdict(list)
        for run in dict.fromkeys(runs):
            groups[shapes_of(run)].append(run)
        on_host = [group for group in groups.values() if group[0][0].on_host]
        on_card = [group for group in groups.values() if not group[0][0].on_host]
        made = [*(self._on_host(group, uploads) for group in on_host), *self.on_card(on_card)]
        letterboxes: dict[Placed, torch.Tensor] = {}
        for group, images in zip((*on_host, *on_card), made, strict=True):
            parts = images.split([len(pictures) for pictures, _ in group]) if len(group) > 1 else [images]
            letterboxes.update(zip(group, parts, strict=True))
        return letterboxes

    def on_card(self, groups: Sequence[Group]) -> list[torch.Tensor]:
        """Returns one tensor for each group of pictures on the GPU."""
        made = []
        for start in range(0, len(groups), MAX_SAMPLES):
            assert self._card
            made += self._card.keep(CardRenderer).letterboxes(groups[start : start + MAX_SAMPLES])
        return made

    def close(self) -> None:
        self.host_pipelines.release()
        if self._trim:
            self._trim()

    def _on_host(self, group: Group, uploads: bool) -> torch.Tensor:
        resized_shape, padded_shape = _sample_shapes(group)
        resized, images = np.empty(resized_shape, np.uint8), np.empty(padded_shape, np.uint8)
        frames = [(image, geometry) for pictures, geometry in group for image in pictures.arrays]
        for (image, geometry), place in zip(frames, resized, strict=True):
            if (made := resized_on_host(image, geometry, place)) is not place:
                place[:] = made
        with self.host_pipelines.running([torch.from_numpy(resized)], [group[0][1].output_hw]) as letterboxes:
            images[:] = np.asarray(letterboxes[0])[:, ::-1]  # This copy turns the planes from BGR to RGB at no cost.
        if not (self._card and uploads):
            return torch.from_numpy(images)
        with self._card.working():
            return self._card.upload(torch.from_numpy(images))


class CardRenderer:
    """The renderer's part on one GPU, which all loaders share. Get it with `card.keep`."""

    def __init__(self, card: Card) -> None:
        self._card, self._pipelines = card, Pipelines(card.device)
        self._turn = threading.Lock()  # One pipeline keeps up with the GPU, and each further one would hold memory.
        self._held_bytes = 0  # DALI keeps its last input, and a buffer for its largest output.

    def letterboxes(self, groups: Sequence[Group]) -> list[torch.Tensor]:
        resized_shapes, padded_shapes = zip(*map(_sample_shapes, groups), strict=True)
        with self._card.working():
            resized, images, stream = (
                self._empty(resized_shapes),
                self._empty(padded_shapes),
                self._card.thread_stream(),
            )
            self._card.launch(launches(_draw_jobs(groups, resized[0].data_ptr())), stream.handle)
            stream.wait()
            padded_hw = [shape[2:] for shape in padded_shapes]
            with self._turn, self._pipelines.running(resized, padded_hw, stream.handle) as letterboxes:
                self._held_bytes = max(self._held_bytes, images[0].untyped_storage().nbytes())
                stream.copy_from_dali(images[0].data_ptr(), letterboxes)
                stream.wait()
        return images

    def release(self, above_bytes: int = -1) -> None:
        if self._held_bytes > above_bytes:
            self._held_bytes = 0
            self._pipelines.release()

    def _empty(self, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        """Allocates tensors back to back, which is how DALI takes and gives a batch without a copy of its own."""
        if len(shapes) == 1:
            return [self._card.empty(*shapes[0])]
        sizes = list(map(math.prod, shapes))
        return [part.view(shape) for part, shape in zip(self._card.empty(sum(sizes)).split(sizes), shapes, strict=True)]


def _sample_shapes(group: Group) -> tuple[tuple[int, int, int, int], tuple[int, int, int, int]]:
    """Returns the shapes of a group before and after DALI."""
    count, geometry = sum(len(pictures) for pictures, _ in group), group[0][1]
    return (count, *geometry.resized_hw, 3), (count, 3, *geometry.output_hw)


def _draw_jobs(groups: Sequence[Group], output_address: int) -> list[DrawJob]:
    """Returns the kernel's jobs. Runs that are alike and lie back to back share one."""
    jobs: list[DrawJob] = []
    for pictures, geometry in (run for group in groups for run in group):
        job = DrawJob(pictures.planes.data_ptr(), output_address, pictures.format, geometry, len(pictures), as_rgb=True)
        output_address += job.layers * 3 * math.prod(geometry.resized_hw)
        if jobs and job.continues(jobs[-1]):
            jobs[-1] = jobs[-1]._replace(layers=jobs[-1].layers + job.layers)
        else:
            jobs.append(job)
    return jobs


def stack(parts: Sequence[torch.Tensor], card: Card | None) -> torch.Tensor:
    """Copies runs of letterboxes into memory that belongs to the caller, on the caller's stream."""
    if card is None:  # torch would copy on threads that then spin, and take cores from the decoders.
        return torch.from_numpy(np.concatenate([part.numpy() for part in parts]))
    for part in {part.untyped_storage().data_ptr(): part for part in parts}.values():
        card.lend(part)
    return torch.cat(list(parts))
