"""Two stand-ins for `cv2.VideoWriter` that do not hold the loop up."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.encode.encoder import DEFAULT_CODEC, Encoder, require_encoder
from yolo_dali.encode.encoding import Encoding, InOrder
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime import arguments
from yolo_dali.runtime.limits import usable_cores

OPENCV_WRITER = cv2.VideoWriter
MP4_SUFFIXES = (".mp4", ".m4v", ".mov")
WAITING_FRAMES = 8
COPYING_THREADS, LARGE_FRAME_BYTES = 3, 2**21


class _Copier:
    """Copies a frame into reused memory. Where there are cores to spare, several share a large one."""

    def __init__(self) -> None:
        self._spare, self._helpers = SpareFrames(), ThreadPoolExecutor(COPYING_THREADS - 1, "yolo_dali copying")
        self._has_spare_cores = usable_cores() >= 2 * COPYING_THREADS

    def __call__(self, image: Any) -> np.ndarray:
        array = np.asarray(image.get() if isinstance(image, cv2.UMat) else image)
        if array.dtype != np.uint8 or array.nbytes < LARGE_FRAME_BYTES:
            return array.copy()
        copy, count = self._spare.empty(array.shape), COPYING_THREADS if self._has_spare_cores else 1
        own, *others = zip(np.array_split(copy, count), np.array_split(array, count), strict=True)
        copying = [self._helpers.submit(np.copyto, *part) for part in others]
        np.copyto(*own)
        for each in copying:
            each.result()
        return copy


class _PassesForOpenCvs:
    fourcc = staticmethod(OPENCV_WRITER.fourcc)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This satisfies `isinstance`. A true subclass of OpenCV's type corrupts the heap."""
        return OPENCV_WRITER


class VideoWriter(_PassesForOpenCvs):
    """Takes the place of `cv2.VideoWriter`, and writes H.264 in MP4 on all cores.

        writer = VideoWriter("out.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 30, (1920, 1080))

    The `positional` and `named` arguments are OpenCV's: filename, [apiPreference,] fourcc, fps, frameSize, and isColor
    or params. The filename must end in .mp4, .m4v or .mov. The fourcc and the apiPreference have no effect, and `codec`
    names another of FFmpeg's encoders.
    You may reuse an array as soon as `write` returns. Up to 2 GiB of frames wait for the encoder. A frame of the wrong
    size raises `ValueError`. A failed write raises `OSError`, from a later `write` or from `release`. A writer that you
    never release is finished when it is dropped, or at exit.
    """

    def __init__(self, *positional: Any, codec: str = DEFAULT_CODEC, **named: Any) -> None:
        require_encoder(codec)
        self._codec, self._copy = codec, _Copier()
        self._release: weakref.finalize[[], VideoWriter] | None = None
        if positional or named:
            self.open(*positional, **named)

    def open(self, *positional: Any, **named: Any) -> bool:
        """Takes the constructor's arguments, and releases the earlier file."""
        self.release()
        if len(positional) > 3 and np.ndim(positional[3]) == 0:  # With an apiPreference, the fourth is the rate.
            positional = positional[0], *positional[2:]
        named.pop("apiPreference", None)
        self._open(*positional, **named)
        return True

    def write(self, image: np.ndarray) -> None:
        """Takes a BGR frame, or a grey one if isColor is False."""
        if not self.isOpened():
            raise ValueError("this VideoWriter is not open, so the frame would be lost")
        picture = self._copy(image)
        if picture.dtype != np.uint8 or picture.shape not in self._shapes:
            raise ValueError(
                f"{self._path} takes uint8 frames of {self._shapes[0]}, got {picture.dtype} {picture.shape}"
            )
        is_grey = picture.shape[2:] != (3,)
        as_bgr: Callable[[], Any] = functools.partial(cv2.cvtColor, picture, cv2.COLOR_GRAY2BGR)
        self._encoding.add(self._encoding.count / self._fps, as_bgr if is_grey else lambda: picture)

    def release(self) -> None:
        """Waits until the file is complete."""
        if self._release:
            self._copy = _Copier()  # This frees the old copier's frames.
            self._release()

    def isOpened(self) -> bool:  # noqa: N802  OpenCV's spelling.
        return bool(self._release and self._release.alive)

    def get(self, propId: int) -> float:  # noqa: N803
        """Returns 0, as OpenCV does for a property that a writer lacks."""
        return 0.0

    def set(self, propId: int, value: float) -> bool:  # noqa: N803
        """Returns False, as OpenCV does for a property that a writer lacks."""
        return False

    def getBackendName(self) -> str:  # noqa: N802
        return "FFMPEG"

    def _open(
        self,
        filename: str | os.PathLike[str],
        fourcc: int,
        fps: float,
        frameSize: Sequence[int],  # noqa: N803
        isColor: bool | Sequence[int] = True,  # noqa: N803
        params: Sequence[int] = (),
    ) -> None:
        self._path, self._fps = Path(filename).absolute(), float(fps)
        if self._path.suffix.lower() not in MP4_SUFFIXES:
            raise ValueError(f"VideoWriter writes MP4, so name the file {self._path.with_suffix('.mp4').name}")
        if not 0 < self._fps < math.inf:
            raise ValueError(f"fps must be above 0, got {fps}")
        width, height = (arguments.whole("frameSize", side) for side in frameSize)
        # OpenCV takes its `params` in the same place as `isColor`.
        pairs = isColor if isinstance(isColor, Sequence) else [cv2.VIDEOWRITER_PROP_IS_COLOR, isColor, *params]
        is_colour = dict(zip(pairs[::2], pairs[1::2], strict=True)).get(cv2.VIDEOWRITER_PROP_IS_COLOR, True)
        self._shapes = [(height, width, 3)] if is_colour else [(height, width), (height, width, 1)]
        Encoder(self._codec, (height, width), is_live=False)  # A bad size is refused now, not frames later.
        self._path.write_bytes(b"")
        self._encoding = Encoding(self._path, self._codec, 1 / self._fps, 3 * height * width, default_budget(None))
        self._release = weakref.finalize(self, self._encoding.close)


def writer_of(codec: str) -> type[VideoWriter]:
    """Returns a stand-in for `cv2.VideoWriter` with this codec. It is a class, since scripts also ask `isinstance`."""
    require_encoder(codec)
    return type("VideoWriter", (VideoWriter,), {"__init__": functools.partialmethod(VideoWriter.__init__, codec=codec)})


class WriterOnThread(_PassesForOpenCvs):
    """Runs OpenCV's own writer on a thread, so the file is the same. Every call but `write` waits for that thread."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        self._real, self._in_order = OPENCV_WRITER(*positional, **named), InOrder(WAITING_FRAMES)
        self._copy = _Copier()
        weakref.finalize(self, _finish, self._in_order, self._real)

    def write(self, image: Any) -> None:
        self._in_order.call(self._real.write, self._copy(image))

    def __getattr__(self, name: str) -> Any:
        method = getattr(object.__getattribute__(self, "_real"), name)

        def call(*positional: Any, **named: Any) -> Any:
            self._in_order.wait()
            return method(*positional, **named)

        return call


def _finish(in_order: InOrder, writer: cv2.VideoWriter) -> None:
    try:
        in_order.close()
    finally:
        writer.release()
