"""Gives the reader's batches the form and the attributes of Ultralytics' `LoadImagesAndVideos`."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from ultralytics.data.loaders import LoadImagesAndVideos

from yolo_dali.ahead.lookahead import Place, Upcoming
from yolo_dali.loaders.batching import Slice, one_behind
from yolo_dali.loaders.frame import Frame
from yolo_dali.render.geometry import PAD_GREY
from yolo_dali.render.renderer import stack
from yolo_dali.ultralytics.reader import Reader
from yolo_dali.ultralytics.results import Foresee, Original, Originals

TheirBatch = tuple[list[str], Originals, list[str]]
Prepared = tuple[list[Slice], Originals]


def _originals(slices: Sequence[Slice], reader: Reader) -> Iterator[Original]:
    for run, start, stop, *_ in slices:
        assert run.pictures
        for index, (number, seconds, *_) in enumerate(run.positions[start:stop], start):
            yield Original(Frame(run.pictures, reader.card, index), run.pictures.format.nbytes, number, seconds)


def _letterboxes(slices: Sequence[Slice], reader: Reader) -> torch.Tensor:
    """Returns a batch's letterboxes. If the pictures have several shapes, all get the full size."""
    if len({part.run.geometry.source_hw for part in slices}) == 1:
        return stack([part.images for part in slices], reader.card)
    return torch.cat([_at_full_size(part, reader) for part in slices])


def _at_full_size(part: Slice, reader: Reader) -> torch.Tensor:
    tight = part.run.geometry
    full = reader.fit._replace(auto=False).place(tight.source_hw)
    top, left = full.top - tight.top, full.left - tight.left
    rows, columns = (wide - narrow for wide, narrow in zip(full.output_hw, tight.output_hw, strict=True))
    images = stack([part.images], reader.card)
    return torch.nn.functional.pad(images, (left, columns - left, top, rows - top), value=PAD_GREY)


class Dataset(LoadImagesAndVideos):
    """Takes over from Ultralytics' loader, once that has found the files.

    On CUDA the predictor may iterate on another thread, and reads `mode` and `fps` from a shallow copy for each batch.
    With `frames_ahead`, it reads so many frames at a time, and gives them one by one.
    """

    def __init__(self, theirs: LoadImagesAndVideos, reader: Reader) -> None:
        theirs.close()
        self.__dict__.update(vars(theirs))
        self.reader, self.count, self.frame, self.frames_ahead = reader, 0, 0, 0
        self.foresee: Foresee | None = None

    def __iter__(self) -> Iterator[TheirBatch]:
        video, groups = None, self._groups()
        if self.frames_ahead or self.foresee:
            groups = one_behind(groups)
        for slices, originals in itertools.chain.from_iterable(groups):
            paths, run = [path for part in slices for path in part.paths], slices[0].run
            if run.files:
                numbers = [file + 1 for part in slices for file in part.run.files[part.start : part.stop]]
                self.mode, self.count = "image", numbers[-1]
                labels = [f"image {number}/{self.nf}" for number in numbers]
            else:
                # The reader's own attributes may have moved on to the next video.
                before, video = self.frame if run.file == video else 0, run.file
                self.mode, self.count, self.frame = "video", video, before + len(paths)
                self.fps, self.frames = self.reader.headers[video]
                labels = [
                    f"video {video + 1}/{self.nf} (frame {n + 1}/{self.frames})" for n in range(before, self.frame)
                ]
            prefixes = [f"{label} {path}: " for label, path in zip(labels, paths, strict=True)]
            yield paths, originals, prefixes
        self.count = self.nf

    def close(self) -> None:
        self.reader.close()

    def _groups(self) -> Iterator[list[Prepared]]:
        """Yields lists of the batches that are read together."""
        reader, last = self.reader, None
        for slices in reader.slices(self.frames_ahead or self.bs):
            originals = list(_originals(slices, reader))
            if self.foresee and not slices[0].run.files:
                self.foresee(0, slices[0].paths[0], originals)
            if not self.frames_ahead:
                yield [(slices, Originals(originals, partial(_letterboxes, slices, reader)))]
                continue
            group: list[Prepared] = []
            for _, alike in itertools.groupby(slices, lambda part: part.run.geometry.source_hw):
                parts = list(alike)
                upcoming = Upcoming([part.images for part in parts])
                if last and last.shape == upcoming.shape:
                    last.following = upcoming
                for row, frame in enumerate(frame for part in parts for frame in _each_frame(part)):
                    own = Originals([originals[len(group)]], partial(_letterboxes, [frame], reader))
                    own.place, last = Place(upcoming, row), upcoming
                    group.append(([frame], own))
            yield group


def _each_frame(part: Slice) -> Iterator[Slice]:
    return (Slice(part.run, at, at + 1, [path]) for at, path in enumerate(part.paths, part.start))
