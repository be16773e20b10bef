"""Makes letterboxes. render.cu or OpenCV converts and resizes the pictures, and DALI pads and permutes them."""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain, islice

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from yolo_dali.device.card import Card
from yolo_dali.render.dali_pipeline import MAX_SAMPLES, Pipelines
from yolo_dali.render.draw import DrawJob, launches
from yolo_dali.render.geometry import Geometry
from yolo_dali.render.letterbox import resized_on_host
from yolo_dali.render.pictures import Pictures

HOST_RUN_BYTES = 24 * 2**20
MAX_IDLE_BYTES = 32 * 2**20
HOST_SAMPLES = 8  # So many frames repay the fixed cost of a DALI run, and still stay in the processor's caches.

Placed = tuple[Pictures, Geometry]
Group = Sequence[Placed]  # Runs with the same `shapes_of`, whose letterboxes make one tensor.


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
            groups[None if run[0].on_host else shapes_of(run)].append(run)
        on_host = groups.pop(None, [])
        letterboxes = dict(zip(on_host, self._on_host(on_host, uploads), strict=True))
        for group, images in zip(groups.values(), self.on_card(list(groups.values())), strict=True):
            parts = images.split([len(pictures) for pictures, _ in group]) if len(group) > 1 else [images]
            letterboxes.update(zip(group, parts, strict=True))
        return letterboxes

    def on_card(self, groups: Sequence[Group]) -> list[torch.Tensor]:
        """Returns one tensor for each group of pictures on the GPU."""
        return self._card.keep(CardRenderer).letterboxes(groups) if self._card and groups else []

    def close(self) -> None:
        self.host_pipelines.release()
        if self._trim:
            self._trim()

    def _on_host(self, runs: Sequence[Placed], uploads: bool) -> list[torch.Tensor]:
        made = [np.empty((len(pictures), 3, *geometry.output_hw), np.uint8) for pictures, geometry in runs]
        frames = zip(((image, geometry) for run, geometry in runs for image in run.arrays), chain(*made), strict=True)
        while some := list(islice(frames, HOST_SAMPLES)):
            resized = [resized_on_host(*frame) for frame, _ in some]
            with self.host_pipelines.running(resized, [place.shape[1:] for _, place in some]) as letterboxes:
                for index, (_, place) in enumerate(some):
                    place[:] = np.asarray(letterboxes[index])[::-1]  # The copy turns BGR to RGB at no cost.
        if not (self._card and uploads and made):
            return list(map(torch.from_numpy, made))
        with self._card.working():
            return [self._card.upload(torch.from_numpy(images)) for images in made]


class CardRenderer:
    """The renderer's part on one GPU, which all loaders share. Get it with `card.keep`."""

    def __init__(self, card: Card) -> None:
        self._card, self._pipelines = card, Pipelines(card.device)
        self._turn = threading.Lock()  # One pipeline keeps up with the GPU, and each further one would hold memory.
        self._held_bytes = 0  # DALI keeps its last input, and a buffer for its largest output.

    def letterboxes(self, groups: Sequence[Group]) -> list[torch.Tensor]:
        """Draws the pictures into the memory that their letterboxes will take, and has DALI make those."""
        counts, geometries = [sum(len(run) for run, _ in group) for group in groups], [group[0][1] for group in groups]
        padded_hw = np.repeat([each.output_hw for each in geometries], counts, axis=0)
        offsets = [0, *np.cumsum(3 * padded_hw.prod(1)).tolist()]
        with self._card.working():
            memory, stream = self._card.empty(offsets[-1]), self._card.thread_stream()
            self._card.launch(launches(_draw_jobs(groups, memory.data_ptr())), stream.handle)
            runs = _views(memory, [(n, *each.resized_hw, 3) for n, each in zip(counts, geometries, strict=True)])
            frames = runs[0] if len(runs) == 1 else [frame for run in runs for frame in run]
            stream.wait()
            # The last come first, so that no letterbox overwrites a picture that DALI has yet to read.
            for start in reversed(range(0, len(frames), MAX_SAMPLES)):
                some = frames[own := slice(start, start + MAX_SAMPLES)]
                # As plain capsules, since DALI would have torch export each tensor, and that waits for the GPU.
                samples = to_dlpack(some) if isinstance(some, torch.Tensor) else list(map(to_dlpack, some))
                with self._turn, self._pipelines.running(samples, padded_hw[own], stream.handle) as letterboxes:
                    self._held_bytes = max(self._held_bytes, offsets[-1])
                    stream.copy_from_dali(memory.data_ptr() + offsets[start], letterboxes)
                    stream.wait()
        return _views(memory, [(n, 3, *each.output_hw) for n, each in zip(counts, geometries, strict=True)])

    def release(self, above_bytes: int = -1) -> None:
        if self._held_bytes > above_bytes:
            self._held_bytes = 0
            self._pipelines.release()


def _views(memory: torch.Tensor, shapes: Sequence[tuple[int, int, int, int]]) -> list[torch.Tensor]:
    """Lays tensors out back to back, which is how DALI takes and gives a batch without a copy of its own."""
    starts = accumulate(map(math.prod, shapes), initial=0)
    strides = ((math.prod(shape[1:]), math.prod(shape[2:]), shape[3], 1) for shape in shapes)
    return list(map(memory.as_strided, shapes, strides, starts))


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
