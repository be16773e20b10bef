"""Groups the reader's frames into the batches of Ultralytics' `LoadImagesAndVideos`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import cv2
import torch
from ultralytics.data.loaders import LoadImagesAndVideos

from yolo_dali.decoders.events import Rendered
from yolo_dali.loaders.batching import Slice
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.renderer import stack
from yolo_dali.render.geometry import PAD_GREY
from yolo_dali.ultralytics.reader import NextVideo, Reader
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
        self.reader, self.count = reader, 0

    def __iter__(self) -> Iterator[Batch]:
        held: list[Slice] = []
        prefixes: list[str] = []

        def flushed() -> Iterator[Batch]:
            nonlocal held, prefixes
            if held:
                batch = [path for part in held for path in part.paths], Originals(held, self.reader), prefixes
                held, prefixes = [], []
                yield batch

        for item in self.reader.read(self.vid_stride):
            if isinstance(item, NextVideo):
                yield from flushed()
                self._begin(item)
                continue
            start, end = 0, self._usable_frames(item)
            while start < end:
                stop = min(start + self.bs - len(prefixes), end)
                paths, more_prefixes = self._advance(item.file, start, stop)
                held.append(Slice(item, start, stop, paths))
                prefixes += more_prefixes
                start = stop
                if len(prefixes) == self.bs:
                    yield from flushed()
        yield from flushed()
        self.count = self.nf

    def close(self) -> None:
        self.reader.close()

    def _begin(self, video: NextVideo) -> None:
        if not video.capture.isOpened():
            raise FileNotFoundError(f"Failed to open video {self.files[video.file]}")
        self.mode, self.count, self.frame = "video", video.file, 0
        self.fps = video.capture.get(cv2.CAP_PROP_FPS)
        self.frames = int(video.capture.get(cv2.CAP_PROP_FRAME_COUNT) / self.vid_stride)
        video.capture.release()

    def _usable_frames(self, run: Rendered) -> int:
        """Ultralytics ends a video at the count in its header, or at the first failed read, even in mid-stride."""
        if run.file < self.ni:
            return len(run.positions)
        if run.positions[0].frames_read <= run.positions[0].number:
            return 0
        return min(len(run.positions), self.frames - self.frame) if self.frames > 0 else len(run.positions)

    def _advance(self, file: int, start: int, stop: int) -> tuple[list[str], list[str]]:
        """Moves the attributes over some of a run's frames. Returns their paths and log prefixes."""
        if file < self.ni:
            self.mode, self.count = "image", file + stop
            paths = self.files[file + start : file + stop]
            return paths, [f"image {n}/{self.nf} {path}: " for n, path in enumerate(paths, file + start + 1)]
        path, numbers = self.files[file], range(self.frame + 1, self.frame + 1 + stop - start)
        self.frame = numbers[-1]
        prefixes = [f"video {file + 1}/{self.nf} (frame {n}/{self.frames}) {path}: " for n in numbers]
        return [path] * len(numbers), prefixes
