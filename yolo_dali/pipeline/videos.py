"""The jobs that read videos: one for each piece, or one for all that is left when a decoder has refused."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import av
import cv2

from yolo_dali.decoders.events import Decoded, Decoder, Event, NearEnd, Opened, Problem, Refused, Rendered, Routed
from yolo_dali.decoders.fallback import FIRST_CHOICE, Situation, attempt, successor
from yolo_dali.decoders.ffmpeg import FfmpegDecoder
from yolo_dali.decoders.opencv_video import closing_events, read_video
from yolo_dali.decoders.piecewise import MIN_PIECE_PACKETS, DecodableVideo, Stretch, cut, decode_piece
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.ordered import Events, Job, Step
from yolo_dali.render.pictures import Layout, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.render.renderer import HOST_RUN_BYTES
from yolo_dali.runtime.errors import Damaged, NotExact
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.runtime.threads import ThreadGroup, made_promptly
from yolo_dali.sources.memory import Source
from yolo_dali.video.capture import open_capture
from yolo_dali.video.file import VideoFile
from yolo_dali.video.packet import Packet
from yolo_dali.video.sampling import Position, Sampling

T = TypeVar("T")

VIDEOS_OPENED_AHEAD = 6
MAX_PIECE_BYTES = 64 * 2**20

# A longer run costs less Python for each frame, and more memory, unless its pictures are kept anyway.
RUN_BYTES, KEPT_RUN_BYTES = 40 * 2**20, 192 * 2**20
DOWNLOADED_RUN_BYTES = 96 * 2**20  # The BGR of two is on the host at once.
HOST_LETTERBOX_BYTES = 4 * 2**20  # They stay in the processor's caches.
SPARE_FRAME_BYTES = 2 * 2**20  # The allocator itself reuses the memory of smaller frames.
MIN_RUN_FRAMES, MAX_RUN_FRAMES = 8, 128
RUNS_AHEAD = 8  # A job whose length is not known may decode this many runs ahead.
CORES_PER_OPENCV_VIDEO = 4


class Video(NamedTuple):
    file: int
    source: Source
    sampling: Sampling
    with_capture: bool  # OpenCV opens files one at a time, so a capture that nobody reads is left out.


class _Opened(NamedTuple):
    file: VideoFile
    video: DecodableVideo | NotExact
    capture: cv2.VideoCapture | None


class _Runs(NamedTuple):
    """How many frames are decoded at once, how many bytes of letterboxes are drawn at once, and what it all takes."""

    frames: int
    drawn_bytes: int
    working_bytes: int
    kept_bytes: int  # Each frame that waits takes this much.


@dataclass
class VideoJobs:
    placement: Placement
    finisher: Finisher
    budget_bytes: int
    is_replaced: Callable[[int], bool]
    group: ThreadGroup

    def steps(self, videos: Sequence[Video]) -> Iterator[Step]:
        spare = SpareFrames() if self.finisher.outputs.originals and not self.finisher.upload_card else None
        with contextlib.closing(self._opened(videos)) as opened:
            for file, video, capture in opened:
                with contextlib.closing(file):
                    if file.unreadable_because and file.is_recent:
                        yield [NearEnd(file.index, file)]
                    yield _opening_events(file, capture)
                    if isinstance(video, NotExact):
                        yield self._opencv_job(file, Decoder("opencv", str(video)), 0)
                        continue
                    yield [Routed(file.index, video.route)]
                    for step in _until_refused(file, self._pieces(file, video, len(videos), spare)):
                        yield [step] if isinstance(step, Refused) else step

    def takeover(self, refused: Refused, first_number: int) -> Job:
        """Returns the job that reads the rest of a video, from the first frame that the caller has not had."""
        route = successor(refused.route, refused.refusal, Situation.MID_FILE, first_number)
        if route.name == "ffmpeg":
            events = _until_refused(refused.video, self._by_ffmpeg(refused.video, route), route)
            return Job(refused.file, lambda: events, 0, RUNS_AHEAD * HOST_RUN_BYTES)
        if isinstance(refused.refusal, Damaged):
            damage = Problem(refused.file, f"damaged at or after frame {first_number}: {refused.refusal}")
            return self._opencv_job(refused.video, route, first_number, damage)
        return self._opencv_job(refused.video, route, first_number)

    def continuation(self, grown: VideoFile, last: Position | None) -> Job:
        """Returns the job that reads a grown file anew, from the frame after the `last` that the caller has had."""
        first_number = last.number + 1 if last else 0

        def work() -> Events:
            earlier = last
            for event in self._read_on(grown, first_number):
                if earlier and isinstance(event, Rendered):
                    if event.positions[0].seconds <= earlier.seconds:
                        cause = f"frames before frame {first_number} were not yet written at their turn"
                        yield Problem(grown.index, cause)
                    earlier = None
                yield event

        return Job(grown.index, work, 0, RUNS_AHEAD * HOST_RUN_BYTES)

    def _read_on(self, grown: VideoFile, first_number: int) -> Iterator[Event]:
        with _reopened(grown, first_number) as file:
            if grown.unreadable_because:
                yield from _opening_events(file, open_capture(file.path, 1))
            if isinstance(video := attempt(DecodableVideo, file, self.placement), NotExact):
                yield from self._opencv_job(file, Decoder("opencv", str(video)), first_number).work()
            else:
                yield from _until_refused(file, self._in_one_job(file, video, video.route))

    def _opened(self, videos: Sequence[Video]) -> Generator[_Opened, None, None]:
        unopened, opening = iter(videos), deque[Future[_Opened]]()
        try:
            while True:
                for video in itertools.islice(unopened, VIDEOS_OPENED_AHEAD - len(opening)):
                    opening.append(self.group.spawn("opening", self._open, video))
                if not opening:
                    return
                yield opening.popleft().result()
        finally:
            for opened in opening:
                if not opened.exception():
                    opened.result().file.close()

    def _open(self, video: Video) -> _Opened:
        file = VideoFile(video.file, video.source, video.sampling)
        decodable = attempt(DecodableVideo, file, self.placement)
        return _Opened(file, decodable, open_capture(video.source, 1) if video.with_capture else None)

    def _pieces(self, file: VideoFile, video: DecodableVideo, videos: int, spare: SpareFrames | None) -> Iterator[Step]:
        runs, is_on_card = self._runs(video.pixels), video.pixels.layout is not Layout.BGR
        is_large = video.pixels.nbytes >= SPARE_FRAME_BYTES
        working_bytes = video.decoder.working_bytes(video.pixels) + runs.working_bytes
        hurried: Callable[[Iterator[Any]], Iterator[Any]] = made_promptly if is_on_card else iter

        def finish(decoded: Generator[Event, None, None]) -> Events:
            with contextlib.closing(decoded):
                yield from hurried(_until_refused(file, self._finished(decoded, runs)))

        for first, rest in self._cut(video, runs, hurried):
            if self.is_replaced(file.index):
                return
            decoder = video.decoder
            if isinstance(decoder, FfmpegDecoder):
                pieces = 1 if rest else videos * max(_estimated_frames(file) / len(first.packets), 1)
                decoder = decoder.for_piece(math.ceil(usable_cores() / pieces), spare if is_large else None)
            frames = RUNS_AHEAD * runs.frames // 2 if rest else first.wanted
            work = functools.partial(finish, decode_piece(decoder, file, first, rest or (), runs.frames))
            yield Job(file.index, work, working_bytes, frames * runs.kept_bytes, decoder.concurrency, bool(rest))
        if events := _ending_events(file, video):
            yield events

    def _cut(
        self, video: DecodableVideo, runs: _Runs, hurried: Callable[[Iterator[Stretch]], Iterator[Stretch]] = iter
    ) -> Iterator[tuple[Stretch, Iterator[Packet] | None]]:
        """Yields the pieces with wanted frames. One that is too large to hold comes with the rest of its packets."""
        most_bytes = min(self.budget_bytes // 64, MAX_PIECE_BYTES)
        stretches = hurried(cut(video.packets, max(MIN_PIECE_PACKETS, runs.frames * 3 // 4), most_bytes))
        for stretch in stretches:
            self.group.check()
            # Where the job of a piece that was too large has failed, the rest of that piece follows.
            if not (stretch.packets and stretch.packets[0].signature):
                return
            if not stretch.ends_piece:
                yield stretch, _rest_of_piece(stretches)
            elif stretch.wanted:
                yield stretch.trimmed(), None

    def _by_ffmpeg(self, refused: VideoFile, route: Decoder) -> Iterator[Event]:
        """Reads the rest of a refused video with FFmpeg, and leaves out the GPU, which may be what has failed."""
        with _reopened(refused, route.from_frame) as file:
            yield from self._in_one_job(file, DecodableVideo(file, self.placement._replace(card=None), route), route)

    def _in_one_job(self, file: VideoFile, video: DecodableVideo, route: Decoder) -> Iterator[Event]:
        """Decodes the pieces one after another. The route is announced only once it gives a frame."""
        decoder, runs, news = video.decoder, self._runs(video.pixels), [Routed(file.index, route)]
        if isinstance(decoder, FfmpegDecoder):
            decoder = decoder.for_piece(usable_cores())
        for first, rest in self._cut(video, runs):
            with contextlib.closing(decode_piece(decoder, file, first, rest or (), runs.frames)) as decoded:
                for event in self._finished(decoded, runs):
                    if isinstance(event, Rendered):
                        yield from news
                        news = []
                    yield event
        yield from _ending_events(file, video)

    def _opencv_job(self, file: VideoFile, route: Decoder, first_number: int, *problems: Problem) -> Job:
        pixels = PixelFormat(Layout.BGR, (max(file.stored_hw[0], 1), max(file.stored_hw[1], 1)))
        runs = self._runs(pixels)

        def work() -> Events:
            yield from (*problems, Routed(file.index, route))
            frames = runs.frames if all(file.stored_hw) else 1
            events = read_video(file, first_number, frames, lambda: not self.group.stopped)
            with contextlib.closing(events):
                yield from self._finished(events, runs)

        working_bytes = runs.working_bytes + pixels.nbytes * usable_cores()
        concurrency = max(usable_cores() // CORES_PER_OPENCV_VIDEO, 2)
        return Job(file.index, work, working_bytes, RUNS_AHEAD * runs.frames * runs.kept_bytes, concurrency)

    def _runs(self, pixels: PixelFormat) -> _Runs:
        outputs, share = self.finisher.outputs, self.budget_bytes // 24
        letterbox_bytes = self.finisher.letterbox_bytes(pixels)
        if pixels.layout is Layout.BGR:
            fewest, nbytes = 1, HOST_RUN_BYTES
            if letterbox_bytes > pixels.nbytes and not self.finisher.upload_card:
                nbytes = HOST_LETTERBOX_BYTES
        else:
            fewest = MIN_RUN_FRAMES
            nbytes = DOWNLOADED_RUN_BYTES if outputs.arrays else KEPT_RUN_BYTES if outputs.originals else RUN_BYTES
        frames = min(max(min(nbytes, share) // max(pixels.nbytes, letterbox_bytes), fewest), MAX_RUN_FRAMES)
        drawn_bytes = max(min(frames * letterbox_bytes, share), letterbox_bytes)
        return _Runs(frames, drawn_bytes, frames * pixels.nbytes + drawn_bytes, self.finisher.kept_bytes(pixels))

    def _finished(self, events: Iterable[Event], runs: _Runs) -> Iterator[Event]:
        def finished(event: Event) -> Iterable[Event]:
            return self.finisher.in_parts(event, runs.drawn_bytes) if isinstance(event, Decoded) else [event]

        return itertools.chain.from_iterable(map(finished, events))


def _until_refused(
    video: VideoFile, events: Iterator[T], route: Decoder = FIRST_CHOICE
) -> Generator[T | Refused, None, None]:
    """Ends the events with `Refused` at a refusal, which so takes its turn behind the frames before it."""
    while (outcome := attempt(next, events, None)) is not None:
        if isinstance(outcome, NotExact):
            yield Refused(video.index, video, route, outcome)
            return
        yield outcome
        del outcome


def _reopened(file: VideoFile, first_number: int) -> contextlib.closing[VideoFile]:
    return contextlib.closing(VideoFile(file.index, file.path, file.sampling.from_frame(first_number)))


def _opening_events(file: VideoFile, capture: cv2.VideoCapture | None) -> list[Event]:
    others = Problem(file.index, f"it has {file.tracks} video tracks, and only the first is read", lost="none")
    return [Opened(file.index, capture, file.fps), *([others] if file.tracks > 1 else [])]


def _ending_events(file: VideoFile, video: DecodableVideo) -> list[Event]:
    if video.numbering.picker.is_over:
        return []
    return [*([NearEnd(file.index, file)] if file.may_grow else []), *closing_events(file, video.numbering.frames)]


def _estimated_frames(file: VideoFile) -> float:
    return (file.container.duration or 0) / av.time_base * file.fps


def _rest_of_piece(stretches: Iterator[Stretch]) -> Iterator[Packet]:
    for stretch in stretches:
        yield from stretch.packets
        if stretch.ends_piece:
            return
