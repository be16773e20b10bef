"""Gives the reader's batches the form and the attributes of Ultralytics' `LoadImagesAndVideos`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from ultralytics.data.loaders import LoadImagesAndVideos

from yolo_dali.loaders.batching import Slice
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.renderer import stack
from yolo_dali.render.geometry import PAD_GREY
from yolo_dali.ultralytics.reader import Reader
from yolo_dali.ultralytics.results import Original


class Originals(list[Original]):
    """Stands in for a batch's BGR arrays, and brings their letterboxes along."""

    def __init__(self, slices: Sequence[Slice], reader: Reader) -> None:
        self._slices, self._reader, self.nbytes = slices, reader, 0
        for run, start, stop, *_ in slices:
            assert run.pictures
            self.extend(Original(Frame(run.pictures, reader.card, index)) for index in range(start, stop))
            self.nbytes += (stop - start) * run.pictures.format.nbytes

    def letterboxes(self) -> torch.Tensor:
        """uint8 RGB (N, 3, H, W), on the current stream. Pictures of several shapes get the full size."""
        if len({part.run.geometry.source_hw for part in self._slices}) == 1:
            return stack([part.images for part in self._slices], self._reader.card)
        return torch.cat([self._at_full_size(part) for part in self._slices])

    def _at_full_size(self, part: Slice) -> torch.Tensor:
        tight = part.run.geometry
        full = self._reader.fit._replace(auto=False).place(tight.source_hw)
        top, left = full.top - tight.top, full.left - tight.left
        rows, columns = (wide - narrow for wide, narrow in zip(full.output_hw, tight.output_hw, strict=True))
        images = stack([part.images], self._reader.card)
        return torch.nn.functional.pad(images, (left, columns - left, top, rows - top), value=PAD_GREY)


Batch = tuple[list[str], Originals, list[str]]


class Dataset(LoadImagesAndVideos):
    """Takes over from Ultralytics' loader, once that has found the files.

    On CUDA the predictor iterates on another thread, and reads `mode` and `fps` from a shallow copy for each batch.
    """

    def __init__(self, theirs: LoadImagesAndVideos, reader: Reader) -> None:
        theirs.close()
        self.__dict__.update(vars(theirs))
        self.reader, self.count, self.frame = reader, 0, 0

    def __iter__(self) -> Iterator[Batch]:
        video = None
        for slices in self.reader.slices(self.bs):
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
            yield paths, Originals(slices, self.reader), prefixes
        self.count = self.nf

    def close(self) -> None:
        self.reader.close()
