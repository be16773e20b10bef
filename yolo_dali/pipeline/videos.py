"""The jobs that read videos: one for each piece on the card, or one for the whole file with OpenCV."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2

from yolo_dali.decoders.choice import candidates
from yolo_dali.decoders.events import Decoded, Event, Opened, Routed
from yolo_dali.decoders.opencv_video import read_video
from yolo_dali.decoders.piecewise import DecodableVideo, decode_piece
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.pipeline import fallback
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.ordered import Events, Job, OrderedQueue
from yolo_dali.pipeline.renderer import HOST_RUN_BYTES, MAX_HOST_RUN_FRAMES
from yolo_dali.render.pictures import Layout, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.runtime import switching
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.sources.memory import Source
from yolo_dali.video.capture import open_capture
from yolo_dali.video.file import VideoFile
from yolo_dali.video.packet import Packet
from yolo_dali.video.pieces import MIN_PIECE_PACKETS, Stretch, cut
from yolo_dali.video.sampling import Sampling

VIDEOS_OPENED_AHEAD = 6
MAX_PIECE_BYTES = 64 * 2**20

# A longer run costs less Python for each frame, and more memory, unless its pictures are kept anyway.
RUN_BYTES, KEPT_RUN_BYTES = 40 * 2**20, 192 * 2**20
DOWNLOADED_RUN_BYTES = 96 * 2**20  # The BGR of two is on the host at once.
MIN_RUN_FRAMES, MAX_RUN_FRAMES = 8, 128

CORES_PER_OPENCV_VIDEO, MAX_OPENCV_THREADS = 4, 16
HOST_AHEAD_BYTES, MAX_HOST_FRAMES_AHEAD = 224 * 2**20, 64  # Enough for short clips to be decoded side by side.


class Video(NamedTuple):
    file: int
    source: Source
    sampling: Sampling
    with_capture: bool  # OpenCV opens files one at a time, so a capture that nobody reads is left out.


@dataclass
class VideoJobs:
    placement: Placement
    finisher: Finisher
    queue: OrderedQueue
    spare: SpareFrames = field(default_factory=SpareFrames)

    def submit(self, videos: Sequence[Video]) -> None:
        spawn, unopened = self.queue.group.spawn, iter(videos)
        opening: deque[tuple[Future[tuple[VideoFile, DecodableVideo | NotExact]], Future[cv2.VideoCapture] | None]] = (
            deque()
        )
        try:
            while True:
                for video in itertools.islice(unopened, VIDEOS_OPENED_AHEAD - len(opening)):
                    capture = spawn(open_capture, video.source, 1) if video.with_capture else None
                    opening.append((spawn(self._open, video), capture))
                if not opening:
                    return
                opened, capture = opening.popleft()
                file, on_card = opened.result()
                with contextlib.closing(file):
                    self._submit_file(file, on_card, capture.result() if capture else None)
        finally:
            for opened, _ in opening:
                if not opened.exception():
                    opened.result()[0].close()

    def take_over(self, refused: fallback.Refused, first_number: int) -> None:
        """For the reader, when it comes to a refusal."""
        news = fallback.announcement(refused.file, refused.refusal, first_number, is_takeover=True)
        self.queue.replace(self._opencv_job(refused.video, news, first_number))

    def _open(self, video: Video) -> tuple[VideoFile, DecodableVideo | NotExact]:
        card = fallback.attempt(self.placement.decoding_card)
        file = VideoFile(video.file, video.source, video.sampling, for_card=not isinstance(card, NotExact))
        return file, card if isinstance(card, NotExact) else fallback.attempt(
            DecodableVideo, file, self.placement, candidates(file.codec)
        )

    def _submit_file(
        self, file: VideoFile, on_card: DecodableVideo | NotExact, capture: cv2.VideoCapture | None
    ) -> None:
        self.queue.post(Opened(file.index, capture, file.fps))
        if isinstance(on_card, NotExact):
            self.queue.submit(self._opencv_job(file, fallback.announcement(file.index, on_card), 0))
        else:
            self.queue.post(Routed(file.index, on_card.route))
            if failure := fallback.attempt(self._submit_pieces, file, on_card):
                self.queue.post(fallback.Refused(file.index, file, failure))

    def _submit_pieces(self, file: VideoFile, video: DecodableVideo) -> None:
        pixels, budget = video.pixels, self.queue.budget_bytes
        kept_bytes, letterbox_bytes = self.finisher.kept_bytes(pixels), self.finisher.letterbox_bytes(pixels)
        outputs = self.finisher.outputs
        run_bytes = self._run_bytes(
            DOWNLOADED_RUN_BYTES if outputs.arrays else KEPT_RUN_BYTES if outputs.originals else RUN_BYTES
        )
        run_frames = min(max(run_bytes // max(pixels.nbytes, letterbox_bytes), MIN_RUN_FRAMES), MAX_RUN_FRAMES)
        part_bytes = max(run_bytes, self._run_bytes(MIN_RUN_FRAMES * letterbox_bytes))
        drawn_bytes = max(min(run_frames * letterbox_bytes, part_bytes), letterbox_bytes)
        working_bytes = video.decoder.working_bytes(pixels) + run_frames * pixels.nbytes + drawn_bytes
        concurrency = video.decoder.concurrency

        def decode(first: Stretch, rest: Iterable[Packet]) -> Events:
            runs = decode_piece(video.decoder, file.index, first, rest, run_frames)
            with contextlib.closing(runs):
                yield from switching.made_promptly(fallback.until_refused(file, self._finished(runs, part_bytes)))

        piece_packets, piece_bytes = max(MIN_PIECE_PACKETS, run_frames * 3 // 4), min(budget // 64, MAX_PIECE_BYTES)
        stretches = switching.made_promptly(cut(video.packets, piece_packets, piece_bytes))
        for stretch in stretches:
            self.queue.group.check()
            # Where the job of a piece that was too large has failed, the rest of that piece follows.
            if self.queue.is_replaced(file.index) or not (stretch.packets and stretch.packets[0].signature):
                return
            if not stretch.ends_piece:  # Its job demuxes the rest itself, as it goes.
                work = functools.partial(decode, stretch, _rest_of_piece(stretches))
                self.queue.submit(Job(file.index, work, working_bytes, 4 * run_frames * kept_bytes, concurrency))()
            elif stretch.wanted:
                work = functools.partial(decode, stretch.trimmed(), ())
                self.queue.submit(Job(file.index, work, working_bytes, stretch.wanted * kept_bytes, concurrency))
        if not video.numbering.picker.is_over and (problems := file.closing_problems(video.numbering.frames)):
            self.queue.post(*problems)

    def _opencv_job(self, file: VideoFile, news: Sequence[Event], first_number: int) -> Job:
        cores, pixels = usable_cores(), PixelFormat(Layout.BGR, (max(file.stored_hw[0], 1), max(file.stored_hw[1], 1)))
        run_bytes = self._run_bytes(HOST_RUN_BYTES)
        run_frames = min(max(run_bytes // pixels.nbytes, 1), MAX_HOST_RUN_FRAMES) if all(file.stored_hw) else 1

        def work() -> Events:
            yield from news
            events = read_video(file, first_number, run_frames, self.spare, lambda: not self.queue.group.stopped)
            with contextlib.closing(events), contextlib.closing(self.queue.group.one_ahead(events)) as ahead:
                yield from self._finished(ahead, self._run_bytes(KEPT_RUN_BYTES))

        working_bytes = pixels.nbytes * min(cores, MAX_OPENCV_THREADS)
        result_bytes = min(MAX_HOST_FRAMES_AHEAD * self.finisher.kept_bytes(pixels), HOST_AHEAD_BYTES)
        return Job(file.index, work, working_bytes, result_bytes, max(cores // CORES_PER_OPENCV_VIDEO, 2))

    def _run_bytes(self, most: int) -> int:
        return min(most, self.queue.budget_bytes // 24)

    def _finished(self, events: Iterable[Event], part_bytes: int) -> Iterator[Event]:
        def finished(event: Event) -> Iterable[Event]:
            return self.finisher.in_parts(event, part_bytes) if isinstance(event, Decoded) else [event]

        return itertools.chain.from_iterable(map(finished, events))


def _rest_of_piece(stretches: Iterator[Stretch]) -> Iterator[Packet]:
    for stretch in stretches:
        yield from stretch.packets
        if stretch.ends_piece:
            return
