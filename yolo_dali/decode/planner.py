"""Walks the files in order, chooses a decoder for each, and submits the work."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import cv2

from yolo_dali.decode.decoder_pool import DecoderPool
from yolo_dali.decode.events import Ended, Opened, Problem
from yolo_dali.decode.images import ImageFile, decode_images
from yolo_dali.decode.nvdec_video import NvdecVideo
from yolo_dali.decode.opencv_video import read_with_opencv
from yolo_dali.decode.sampling import Sampling
from yolo_dali.decode.schedule import Schedule
from yolo_dali.decode.video_file import VideoFile
from yolo_dali.gpu.card import CARD_FAILURES, Card, cause_of
from yolo_dali.picture import MAX_PIXELS
from yolo_dali.threads import usable_cores

MAX_IMAGE_THREADS = 32
IMAGES_PER_CARD_TASK = 32
IMAGES_PER_OPENCV_TASK = 4
VIDEOS_OPENED_AHEAD = 6
CORES_PER_OPENCV_VIDEO = 4  # FFmpeg decodes each on threads of its own.


class Video(NamedTuple):
    file: int
    path: str
    sampling: Sampling
    capture: cv2.VideoCapture | None = None


class Planner:
    """`card` is the card, or the reason why there is none."""

    def __init__(self, schedule: Schedule, card: Card | str) -> None:
        self._schedule, self._card = schedule, card
        self._open_videos: set[VideoFile] = set()
        self._pool = card if isinstance(card, str) else DecoderPool(card)

    def run(self, images: Sequence[ImageFile], videos: Iterable[Video]) -> None:
        try:
            self._submit_images(images)
            self._submit_videos(iter(videos))
        except Exception as error:
            self._schedule.complete(error)
        else:
            self._schedule.complete()

    def close(self) -> None:
        """Call it when no task is running."""
        while self._open_videos:
            self._open_videos.pop().close()
        if not isinstance(self._pool, str):
            self._pool.close()

    def _submit_images(self, images: Sequence[ImageFile]) -> None:
        threads = min(usable_cores(), MAX_IMAGE_THREADS)
        batch_bytes = 2 * self._schedule.budget.batch
        for is_jpeg, group in itertools.groupby(images, lambda image: image.path.lower().endswith(("jpg", "jpeg"))):
            run = list(group)
            for_card = is_jpeg and not isinstance(self._card, str)
            size = min(IMAGES_PER_CARD_TASK if for_card else IMAGES_PER_OPENCV_TASK, -(-len(run) // threads))
            for start in range(0, len(run), size):
                work = functools.partial(decode_images, run[start : start + size], self._card, batch_bytes)
                self._schedule.submit(work, batch_bytes if for_card else 0, threads)

    def _submit_videos(self, videos: Iterable[Video]) -> None:
        opening: deque[Future[tuple[VideoFile, NvdecVideo | str]]] = deque()
        while True:
            for video in itertools.islice(videos, VIDEOS_OPENED_AHEAD - len(opening)):
                opening.append(self._schedule.crew.spawn(self._open, video))
            if not opening:
                return
            self._submit_video(*opening.popleft().result())

    def _open(self, video: Video) -> tuple[VideoFile, NvdecVideo | str]:
        self._open_videos.add(opened := VideoFile(*video))
        if isinstance(self._pool, str):
            return opened, self._pool
        try:
            return opened, NvdecVideo(opened, self._schedule, self._pool)
        except CARD_FAILURES as failure:
            return opened, cause_of(failure)

    def _submit_video(self, video: VideoFile, on_card: NvdecVideo | str) -> None:
        schedule, (height, width) = self._schedule, video.shown_hw
        schedule.post(Opened(video.index, video.capture), *video.opening_problems())
        if height * width > MAX_PIXELS:
            cause = f"its header claims {width}x{height} pixels, and the limit is {MAX_PIXELS:,}"
            schedule.post(Problem(video.index, cause, unreadable=True), Ended(video.index))
        elif isinstance(on_card, str):
            cores = usable_cores()
            work = functools.partial(read_with_opencv, video, on_card, 0, schedule.crew)
            schedule.submit(work, 3 * height * width * min(cores, 16), max(cores // CORES_PER_OPENCV_VIDEO, 2))
        else:
            on_card.submit()
        video.close()
        self._open_videos.remove(video)
