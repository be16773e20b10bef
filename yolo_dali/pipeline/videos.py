"""Walks the files in order, chooses a decoder for each, and submits the work."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2

from yolo_dali.device.card import CARD_FAILURES, Card, cause_of
from yolo_dali.events import Ended, Opened, Problem
from yolo_dali.image.opencv import ImageFile, decode_images, examine
from yolo_dali.pipeline.ordered import Schedule
from yolo_dali.render.pictures import over_the_limit
from yolo_dali.video.capture import open_capture
from yolo_dali.video.decoder_cache import DecoderPool
from yolo_dali.video.file import VideoFile
from yolo_dali.video.on_card import NvdecVideo
from yolo_dali.video.opencv import submit_to_opencv
from yolo_dali.video.sampling import Sampling

MAX_IMAGE_THREADS = 32
JPEG_ENGINE_THREADS = 4  # Feeding the engine is Python's work, where more only get in each other's way.
IMAGES_PER_CARD_TASK = 28
IMAGES_PER_OPENCV_TASK = 4
VIDEOS_OPENED_AHEAD = 6


class Video(NamedTuple):
    file: int
    path: str
    sampling: Sampling
    with_capture: bool  # OpenCV opens files one at a time, so a capture that nobody reads is left out.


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
        cores, batch_bytes = min(self._schedule.crew.cores.count, MAX_IMAGE_THREADS), self._schedule.budget.batch
        start = 0
        while start < len(images):
            first = examine(images[start].path, self._card)  # Its neighbours tend to be like it.
            if isinstance(first, str):
                threads, most, nbytes = cores, IMAGES_PER_OPENCV_TASK, 0
            else:
                threads, nbytes = JPEG_ENGINE_THREADS, batch_bytes
                most = min(max(batch_bytes // first.file.nbytes, 1), IMAGES_PER_CARD_TASK)
            run = images[start : start + min(most, -(-len(images) // threads))]
            work = functools.partial(decode_images, run, first, self._card, batch_bytes)
            self._schedule.submit(work, nbytes, threads)
            start += len(run)

    def _submit_videos(self, videos: Iterator[Video]) -> None:
        spawn = self._schedule.crew.spawn
        opening: deque[tuple[Callable[[], tuple[VideoFile, NvdecVideo | str]], Callable[[], Any]]] = deque()
        while True:
            for video in itertools.islice(videos, VIDEOS_OPENED_AHEAD - len(opening)):
                capture = spawn(open_capture, video.path, 1) if video.with_capture else lambda: None
                opening.append((spawn(self._open, video), capture))
            if not opening:
                return
            opened, capture = opening.popleft()
            self._submit_video(*opened(), capture())

    def _open(self, video: Video) -> tuple[VideoFile, NvdecVideo | str]:
        opened = VideoFile(video.file, video.path, video.sampling, for_card=not isinstance(self._pool, str))
        self._open_videos.add(opened)
        if isinstance(self._pool, str):
            return opened, self._pool
        try:
            return opened, NvdecVideo(opened, self._schedule, self._pool)
        except CARD_FAILURES as failure:
            return opened, cause_of(failure)

    def _submit_video(self, video: VideoFile, on_card: NvdecVideo | str, capture: cv2.VideoCapture | None) -> None:
        schedule = self._schedule
        schedule.post(Opened(video.index, capture), *video.opening_problems())
        if refusal := over_the_limit(video.stored_hw):
            schedule.post(Problem(video.index, refusal, unreadable=True), Ended(video.index))
        elif isinstance(on_card, str):
            submit_to_opencv(video, on_card, schedule)
        else:
            on_card.submit()
        video.close()
        self._open_videos.remove(video)
