"""Spreads one video file over the card's decode engines."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator

import cv2

from yolo_dali.device.card import CARD_FAILURES, cause_of
from yolo_dali.device.engines import VideoDecoder
from yolo_dali.events import Decoded, Decoder, Position, Problem, Routed
from yolo_dali.pipeline.ordered import Schedule, Task
from yolo_dali.render.pictures import Damaged, NotExact, Orientation, Picture
from yolo_dali.video import probes
from yolo_dali.video.bursts import read_packets
from yolo_dali.video.capture import open_capture
from yolo_dali.video.capture_options import why_opencv_must_read
from yolo_dali.video.decoder_cache import DecoderPool
from yolo_dali.video.demux import coded_pictures, in_one_format
from yolo_dali.video.file import VideoFile
from yolo_dali.video.opencv import read_with_opencv
from yolo_dali.video.pieces import UNSHOWN, Packet, numbered, pieces, trimmed

DECODER_OVERHEAD_BYTES = 24 * 2**20
DECODER_SURFACES = 24  # Its reference pictures, and those on their way out.
MAX_PIECE_BYTES = 64 * 2**20

Shown = list[tuple[Packet, Picture | None]]


class NvdecVideo:
    """Making one reads the first packet, and raises one of `CARD_FAILURES` if the card cannot take the file."""

    def __init__(self, video: VideoFile, schedule: Schedule, pool: DecoderPool) -> None:
        if reason := why_opencv_must_read(live=False):
            raise NotExact(reason)
        if not (video.stream and video.tick_seconds):
            raise NotExact("the file cannot be opened")
        self._video, self._schedule, self._pool = video, schedule, pool
        coded = coded_pictures(pool.card, video.stream, read_packets(video, schedule.crew, schedule.budget.batch))
        first = next(coded, None)
        if first is None:
            raise NotExact("the file holds no packets")
        self._pixels = first.pixels
        if video.is_probed and self._pixels.stored_hw != video.stored_hw:
            raise NotExact("the container and the stream disagree on the picture's size")
        if self._pixels.orientation and self._pixels.orientation != _opencv_orientation(video.path):
            raise NotExact("the stream has a rotation that its container does not")
        self._packets = numbered(in_one_format(itertools.chain([first], coded)), video)

    def submit(self) -> None:
        """Submits the whole file. Where the card has to stop, OpenCV goes on."""
        video, schedule = self._video, self._schedule
        schedule.post(Routed(video.index, Decoder("nvdec")))
        schedule.crew.cores.huddle()
        frames_submitted = 0
        try:
            for piece in pieces(self._packets):
                if video.taken_over_at <= frames_submitted:
                    return
                frames_submitted = self._submit_piece(piece, frames_submitted)
        except CARD_FAILURES as failure:
            schedule.submit(functools.partial(self._take_over, failure.with_traceback(None), frames_submitted), 0, 1)
        else:
            schedule.post(*video.ending(frames_submitted))

    def _submit_piece(self, piece: Iterator[Packet], first_number: int) -> int:
        """Returns the number of the next piece's first frame."""
        concurrency = self._pool.concurrency(self._video.codec)
        next_number = first_number

        def counted() -> Iterator[Packet]:
            nonlocal next_number
            for packet in piece:
                next_number = max(next_number, packet.number + 1)
                yield packet

        unread, held, held_bytes = counted(), [], 0
        limit = min(self._schedule.budget.tasks // concurrency // 2, MAX_PIECE_BYTES)
        for packet in unread:
            held.append(packet)
            if (held_bytes := held_bytes + len(packet.unit.data)) > limit:
                break
        is_whole = held_bytes <= limit
        packets = trimmed(held) if is_whole else itertools.chain(held, unread)
        if packets:
            nbytes = held_bytes + DECODER_OVERHEAD_BYTES + DECODER_SURFACES * self._pixels.nbytes
            wait = self._schedule.submit(functools.partial(self._decode, packets, first_number), nbytes, concurrency)
            if not is_whole:
                wait()  # The task demuxes the rest of its piece itself, as it goes.
        return next_number

    def _decode(self, packets: Iterable[Packet], first_number: int, task: Task) -> None:
        file, next_number = self._video.index, first_number
        task.crew.cores.huddle()
        try:
            with self._pool.borrow(self._video.codec, self._pixels) as decoder:
                for ready in _in_display_order(decoder, packets):
                    task.crew.check()
                    if self._video.taken_over_at < first_number:
                        return
                    if frames := [_decoded(file, packet, picture) for packet, picture in ready if picture]:
                        task.reserve(len(frames) * self._pixels.nbytes)
                        task.emit(*frames)
                        next_number = frames[-1].number + 1
                return
        except CARD_FAILURES as error:
            failure = error.with_traceback(None)
        self._take_over(failure, next_number, task)

    def _take_over(self, failure: Exception, number: int, task: Task) -> None:
        video = self._video
        with self._schedule.crew.lock:
            video.taken_over_at = min(video.taken_over_at, number)
        if isinstance(failure, Damaged):
            task.emit(Problem(video.index, f"damaged at or after frame {number}: {failure}"))
        read_with_opencv(video, cause_of(failure), number, task)


def _decoded(file: int, packet: Packet, picture: Picture) -> Decoded:
    return Decoded(file, picture, packet.number, packet.seconds, Position(packet.number + 1, packet.stamp_ms))


def _opencv_orientation(path: str) -> Orientation:
    return probes.orientation_for(int(open_capture(path, threads=1).get(cv2.CAP_PROP_ORIENTATION_META)) % 360)


def _in_display_order(decoder: VideoDecoder, packets: Iterable[Packet]) -> Iterator[Shown]:
    """Holds the decoder to the order that the stream gives, with no frame lost or added."""
    expected: list[tuple[int, Packet]] = []

    def checked(ready: list[tuple[int, Picture | None]]) -> Shown:
        shown: Shown = []
        for number, picture in ready:
            if number == UNSHOWN:
                continue
            if not expected or expected[0][0] != number:
                raise NotExact("NVDEC shows the frames in another order than the stream gives")
            shown.append((heapq.heappop(expected)[1], picture))
        return shown

    for packet in packets:
        if packet.number != UNSHOWN:
            heapq.heappush(expected, (packet.number, packet))
        if ready := decoder.feed(packet.unit.data, packet.number, packet.wanted):
            yield checked(ready)
    yield checked(decoder.finish())
    if expected:
        raise Damaged("NVDEC dropped a frame")
