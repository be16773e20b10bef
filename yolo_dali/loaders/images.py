"""`LoadImages`: files in, YOLOv5's 5-tuples or batches out."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import cv2
import torch

from yolo_dali.decoders.events import Decoder, Event, Opened, Problem, Rendered, Routed
from yolo_dali.loaders import base
from yolo_dali.loaders.base import Device, Loader, Output, Size, Transforms
from yolo_dali.loaders.batch import Batch, Gathering, Slice, make_batch, shape_of
from yolo_dali.loaders.capture import Capture
from yolo_dali.loaders.frame import Frame
from yolo_dali.loaders.passes import Pass
from yolo_dali.pipeline.finish import Outputs
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.pipeline.videos import Video
from yolo_dali.render.geometry import Cropping, Crops
from yolo_dali.render.renderer import stack
from yolo_dali.runtime import arguments
from yolo_dali.runtime.errors import Unreadable
from yolo_dali.sources.finding import Inputs, find_sources
from yolo_dali.sources.memory import InMemory, Source
from yolo_dali.video.capture import open_capture
from yolo_dali.video.sampling import Sampling

T = TypeVar("T")
Item = tuple[str, Any, Any, cv2.VideoCapture | None, str]
FROM_CAPTURE = ("cap", "frames", "orientation")
MAX_PATIENCE_BYTES = 2**30


class LoadImages(Loader):
    """Iterates over images and videos as YOLOv5's `LoadImages` does, and yields the same bytes.

    Each item is `(path, im, im0, cap, s)`: `im` is the letterbox, RGB (3, H, W), and `im0` the original, BGR (H, W, 3).
    `batches()` is faster. `close()`, `with`, or dropping the loader frees its threads and memory.

        for path, im, im0, cap, s in LoadImages("videos/*.mp4", vid_stride=3): ...

    Args:
        path: A file, a folder, a pattern, or a UTF-8 .txt file that lists those; bytes, a binary file, a BGR array or
            a PIL image; or a list of sources. Only a pattern with `**` searches the folders within a folder.
        img_size: The size of the letterbox: a number or [height, width], up to 16,384.
        stride: The model's stride.
        auto: Pads only up to a multiple of `stride`, and not up to `img_size`.
        transforms: A function of the BGR array, whose result replaces `im`.
        vid_stride: Takes every n-th frame.
        device: None and "" take the current GPU, or the CPU without one. "cuda:1" and 1 are torch's numbers, and
            "1" and "1,2" those of YOLOv5's --device, also after YOLOv5 has hidden the other GPUs.
        output: "numpy" gives arrays. "torch" gives `im` as a tensor on the device, and `im0` as a `Frame`.
        fallback: With False, a file that the GPU cannot decode exactly raises `FallbackError` and closes the loader.
        interval: Takes the first frame of each span of so many seconds, in place of `vid_stride`.
        shard_id: Which share of the files to read, from 0. Together, the shares give exactly the frames of one loader.
        num_shards: How many shares there are. Each takes every `num_shards`-th file.
        memory_budget: How many bytes reading ahead may take. None takes a quarter of the free memory.
        on_error: For an unreadable image, "raise" raises `AssertionError`, and "skip" warns and goes on.
        start: Leaves out each video's frames before this many seconds. The other frames keep their numbers.
        end: Leaves out each video's frames from this many seconds on.

    Attributes:
        files (list[str]): The sources in the order of reading. `nf`, `video_flag`, `mode`, `count`, `frame`, `frames`,
            `cap` and `orientation` are also as in YOLOv5.
        decoders (dict): For each path so far, its decoder's `name` and `is_fallback`, the `reason` for a fallback,
            and `from_frame` if that decoder took over in mid-file.
        skipped (dict[str, str]): The cause for each path so far that gave no frame.
        damaged (dict[str, str]): The cause for each path so far that lost some frames.
        timestamp (float): The last frame's time in its video, in seconds.

    Raises:
        ValueError: An argument is bad.
        FileNotFoundError: A path does not exist, or is a URL.
        AssertionError: The source holds no images or videos, as in YOLOv5.
    """

    def __init__(
        self,
        path: Inputs,
        img_size: Size = 640,
        stride: int = 32,
        auto: bool = True,
        transforms: Transforms = None,
        vid_stride: int = 1,
        *,
        device: Device = None,
        output: Output = "numpy",
        fallback: bool = True,
        interval: float | None = None,
        shard_id: int = 0,
        num_shards: int = 1,
        memory_budget: int | None = None,
        on_error: str = "raise",
        start: float | None = None,
        end: float | None = None,
    ) -> None:
        self.vid_stride, interval = arguments.stride_or_interval(vid_stride, interval)
        self._sampling = Sampling(self.vid_stride, 0, interval, *arguments.span(start, end))
        num_shards = arguments.whole("num_shards", num_shards)
        shard_id = arguments.whole("shard_id", shard_id, 0, num_shards - 1)
        self._budget = None if memory_budget is None else arguments.whole("memory_budget (bytes)", memory_budget)
        self._skips_errors = arguments.choice("on_error", on_error, "raise", "skip") == "skip"
        super().__init__(img_size, stride, auto, transforms, device, output, fallback)

        everything = self._find(path)
        own = everything[shard_id::num_shards]
        self.files, self.video_flag = [str(source) for source, _ in own], [kind == "video" for _, kind in own]
        self.nf, self._in_memory = len(own), {source.name: source for source, _ in own if isinstance(source, InMemory)}
        # YOLOv5 ends a stride on a wanted frame in the source's first video, and starts on one in the others.
        first_video = next((place for place, (_, kind) in enumerate(everything) if kind == "video"), -1)
        self._late_video = first_video // num_shards if first_video % num_shards == shard_id else -1

        self.decoders: dict[str, Decoder] = {}
        self.skipped: dict[str, str] = {}
        self.damaged: dict[str, str] = {}
        self.timestamp = 0.0
        self._pass: Pass | None = None
        self._batched = False
        self._rewind()

    def __getattr__(self, name: str) -> Any:
        """Opens the first video when `cap` is first read. YOLOv5's constructor does so, but that decodes a frame."""
        if name not in FROM_CAPTURE or not any(self.video_flag):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        first = self.video_flag.index(True)
        self._show(first, open_capture(self._source(first), threads=1))
        return vars(self)[name]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the pass and the capture, so that a copy starts afresh."""
        state = {name: value for name, value in vars(self).items() if name not in FROM_CAPTURE}
        return state | dict.fromkeys(("_pass", "_placement", "_loop")) | {"decoders": {}, "skipped": {}, "damaged": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._rewind()

    def __len__(self) -> int:
        return self.nf

    def __iter__(self) -> Iterator[Item]:
        own = self._start(batched=False)

        def next_item() -> Item | None:
            own.check()
            return next(self) if own is self._pass else None

        return iter(next_item, None)

    def __next__(self) -> Item:
        own = self._start(batched=False) if self._pass is None or self._batched else self._pass
        if (run := self._next_run(own)) is None:
            self._loop = None
            raise StopIteration
        (_, index, _, (path,), *_), card = self._use(own, run, 1), own.placement.card
        if run.pictures:
            image, original = None, Frame(run.pictures, card, index)
        else:
            image, original = run.arrays[index]
        if self.transforms:
            image = self.transforms(original.copy() if run.pictures else original)  # type: ignore[arg-type]
        elif run.pictures and run.images is not None:
            image = stack([run.images[index : index + 1]], card)[0]
        if self.mode == "video":
            label = f"video {self.count + 1}/{self.nf} ({self.frame}/{self.frames})"
        else:
            label = f"image {self.count}/{self.nf}"
        base.watch_item(self, [each.images for each in (run, *own.reading.next_runs) if each.images is not None], index)
        return path, image, original, self.cap, f"{label} {path}: "

    @functools.cached_property
    def total_frames(self) -> int:
        """An estimate of how many frames the loader gives, from the videos' headers. The first use opens each video."""
        total = self.video_flag.count(False)
        for index in itertools.compress(range(self.nf), self.video_flag):
            header = open_capture(self._source(index), threads=1).get
            total += self._sampling_of(index).estimate(header(cv2.CAP_PROP_FRAME_COUNT), header(cv2.CAP_PROP_FPS))
        return total

    def batches(
        self,
        size: int,
        dtype: torch.dtype = torch.uint8,
        *,
        originals: bool = True,
        crops: Crops | None = None,
        in_order: bool = True,
    ) -> Iterator[Batch]:
        """Starts afresh, and yields the same frames in batches. A batch ends early where the shape changes.

        It cannot be used with `transforms`, and does not update `cap`, `frames` and `orientation`.

        Args:
            size: The most images in a batch.
            dtype: With `torch.float16` or `torch.float32`, values are scaled to 0..1 exactly as detect.py scales them.
            originals: With False, no full-size frame is kept, which saves most of the GPU memory.
            crops: Up to 256 boxes (x1, y1, x2, y2), or a function from (height, width) to such a list. Each crop of
                each frame becomes one image.
            in_order: With False, still images wait for others of their shape, and `indices` tells where each belongs.
        """
        size = arguments.whole("size", size)
        self._require_batchable(dtype)
        cropping = None if crops is None else Cropping(crops, self._fit)
        # Crops are read in order: their number, and whether they raise, depends on each picture's size.
        own = self._start(True, bool(originals), cropping, in_order=bool(in_order or cropping))
        card = own.placement.card
        patience_bytes = 0 if in_order else min((self._budget or default_budget(card)) // 2, MAX_PATIENCE_BYTES)
        gathering = Gathering(size, shape_of, functools.partial(make_batch, dtype, card), patience_bytes)
        return own.closed_at_error(gathering.to_the_end(self._full_batches(own, gathering, cropping)))

    def keep(self, paths: Iterable[str]) -> None:
        """Narrows `files` to these, each once, and starts afresh. A stride takes the same frames of them as before."""
        firsts = {path: index for index, path in reversed(list(enumerate(self.files)))}
        if unknown := (wanted := set(paths)).difference(firsts):
            raise ValueError(f"{min(unknown)} is not among this loader's `files`")
        kept = sorted(firsts[path] for path in wanted)
        self.close()
        self._late_video = kept.index(self._late_video) if self._late_video in kept else -1
        self.files, self.video_flag = [self.files[i] for i in kept], [self.video_flag[i] for i in kept]
        self.nf, self._pass = len(kept), None
        vars(self).pop("total_frames", None)
        self._rewind()

    def close(self) -> None:
        """Stops reading and frees threads, files and GPU memory. Iterating again starts afresh."""
        self._loop = None
        if self._pass:
            self._pass.close()
            self._release_capture()
        else:
            self._rewind()

    def _find(self, path: Inputs) -> Sequence[tuple[Source, str]]:
        return find_sources(path)

    def _rewind(self) -> None:
        self.mode, self.count, self._frames_used = "image", 0, 0
        self._index_less_file = 0
        self._video: int | None = None
        self._release_capture()
        if any(self.video_flag):
            self.frame = 0
            for name in FROM_CAPTURE:
                vars(self).pop(name, None)
        else:
            self.cap: Any = None

    def _start(
        self, batched: bool, originals: bool = True, cropping: Cropping | None = None, in_order: bool = True
    ) -> Pass:
        if self._pass:  # Before the first pass, a seek of `cap` must hold.
            self._pass.is_superseded = not self._pass.is_over
            self.close()
            self._rewind()
        items = [
            Video(i, self._source(i), self._sampling_of(i), not batched) if is_video else (i, self._source(i))
            for i, is_video in enumerate(self.video_flag)
        ]
        outputs = Outputs(
            self._fit, not self.transforms, originals, self._as_arrays and not batched, cropping, in_order
        )
        self._pass, self._batched = Pass(items, outputs, self._placed(), self._budget), batched
        return self._pass

    def _source(self, file: int) -> Source:
        return self._in_memory.get(self.files[file], self.files[file])

    def _sampling_of(self, file: int) -> Sampling:
        return self._sampling._replace(phase=self._sampling.stride - 1) if file == self._late_video else self._sampling

    def _full_batches(self, own: Pass, gathering: Gathering[T], cropping: Cropping | None) -> Iterator[T]:
        while run := self._next_run(own):
            if cropping and not run.crops:
                cropping.require(run.geometry.source_hw, self.files[run.file])
            first = run.crops[0] if run.crops else run
            if batch := gathering.overdue(first):
                yield batch
                continue
            for part in self._use(own, run, math.ceil(gathering.missing(first) / (len(run.crops) or 1))).by_crop():
                own.check()
                yield from gathering.add(part)

    def _next_run(self, own: Pass) -> Rendered | None:
        """Returns the run that holds the next frame, and reports what happened on the way there."""
        own.check()
        while own is self._pass:
            if self._video is not None and self._shows(self._video) and self.cap.is_taken:
                own.follow(self.cap, self.timestamp if self.frame else None)
            if (run := own.run) and own.used < len(run.positions):
                return run
            own.run = None
            if (event := own.next_event()) is None:
                self.count, self._video = self.nf, None
                self._release_capture()
                break
            if isinstance(event, Rendered):
                own.run, own.used = event, 0
            else:
                self._take_note(event)
        return None

    def _use(self, own: Pass, run: Rendered, most: int) -> Slice:
        """Moves the attributes on over the run's next frames."""
        start, stop = own.used, min(own.used + most, len(run.positions))
        own.used, last = stop, run.positions[stop - 1]
        self.timestamp, self._frames_used = last.seconds, self._frames_used + stop - start
        if files := run.files[start:stop]:
            paths, self.count = [self.files[file] for file in files], max(self.count, files[-1] + 1)
            self.decoders |= dict.fromkeys(paths, self._decoder)
            return Slice(run, start, stop, paths, indices=[file + self._index_less_file for file in files])
        self.frame = max(self.frame, last.passed) + stop - start
        if self._shows(run.file):
            self.cap.position = last
        return Slice(run, start, stop, [self.files[run.file]] * (stop - start), self._fps)

    def _take_note(self, event: Event) -> None:
        path, is_video = self.files[event.file], self.video_flag[event.file]
        self.mode, self.count = ("video", event.file) if is_video else ("image", event.file + 1)
        if not is_video:
            self._video = None
        if isinstance(event, Opened):
            self._video, self.frame, self._fps = event.file, 0, event.fps
            if event.capture and not self._shows(event.file):
                self._show(event.file, event.capture)
        elif isinstance(event, Routed):
            self.decoders[path] = self._decoder = event.decoder
            # Up to the next such event come the images from this file on, each once, though in any order.
            self._index_less_file = self._frames_used - event.file
            self._report_fallback(path, event.decoder)
        elif isinstance(event, Problem):
            self._report(path, event, is_video)

    def _release_capture(self) -> None:
        if capture := vars(self).get("cap"):
            capture.release()

    def _shows(self, file: int) -> bool:
        return getattr(vars(self).get("cap"), "file", None) == file

    def _show(self, file: int, capture: cv2.VideoCapture) -> None:
        self._release_capture()
        self.cap = Capture(file, self._source(file), capture)
        count, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        interval = self._sampling.interval_seconds
        by_time = interval and rate > 0 and min(math.ceil(count / rate / interval), count)
        self.frames = int(by_time or count / self.vid_stride)
        self.orientation = int(capture.get(cv2.CAP_PROP_ORIENTATION_META))

    def _report(self, path: str, problem: Problem, is_video: bool) -> None:
        if problem.lost == "some":
            self.damaged[path] = problem.cause
        elif problem.lost == "all":
            if not (is_video or self._skips_errors):
                raise Unreadable(f"Image Not Found {path}: {problem.cause}")
            self.skipped[path] = problem.cause
            self.damaged.pop(path, None)
        problem.warn(path)
