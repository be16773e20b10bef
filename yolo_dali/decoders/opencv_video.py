"""Reads a video with OpenCV, the reference and so the fallback, without its ways of losing or garbling frames."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from array import array
from collections.abc import Callable, Generator, Iterator
from typing import Any, cast

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from yolo_dali.decoders import probes
from yolo_dali.decoders.events import Decoded, Event, NearEnd, Problem
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.errors import Damaged, NotExact
from yolo_dali.sources.memory import AsFile, Source
from yolo_dali.video.capture import open_capture, open_container, video_tracks
from yolo_dali.video.file import VideoFile
from yolo_dali.video.numbering import Clock
from yolo_dali.video.packet import MAX_HELD_FRAMES
from yolo_dali.video.sampling import Picker, Position
from yolo_dali.video.tags import decode_alone

SAMPLED = np.s_[::15, ::15]  # The step is odd, so as to meet both fields.
ATTEMPTS_VARIABLE, DEFAULT_ATTEMPTS = "OPENCV_FFMPEG_READ_ATTEMPTS", 4096
UNSURE_FRAMES = 4  # At the end of a growing file, the last packet may be half, and B-frames may be yet to come.


class MendedCapture:
    """A capture that reads on over a pause in the picture, and has FFmpeg convert the frames that OpenCV would garble.

    OpenCV 4.13 to 5.0 garble interlaced frames. Older versions take every frame to have the first one's pixel format.
    """

    def __init__(self, source: Source, remote: cv2.VideoCapture | None = None) -> None:
        """A `remote` capture is of a URL whose first frame is progressive. It is not searched for pauses."""
        self._source, self._real, self._is_remote = source, remote or open_capture(source), remote is not None
        self._may_be_stale = probes.may_garble_interlaced()
        self._last_sample: np.ndarray | None = None
        self._second_opinion: Generator[av.VideoFrame, None, None] | None = None
        self._second_frame: av.VideoFrame | None = None
        self._second_count = 0
        self._reformatter = VideoReformatter()
        self._has_one_format = self._is_remote or probes.opencv_version() >= (4, 13)
        self._key_formats, self._looked_at = _key_frame_formats(source), 0
        self._formats_seen: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def grab(self) -> bool:
        is_grabbed = self._real.grab()
        if not is_grabbed and self._real.isOpened() and not self._is_remote:
            is_grabbed = any(self._real.grab() for _ in range(self._packet_counts.failures_at_pause(self._count)))
        if is_grabbed and self._may_be_stale and self._last_sample is None and self._count > 1:
            # Without a sample to compare, FFmpeg would have to decode all the way to a late start.
            self._last_sample = _sample(self._real.retrieve()[1])
        return is_grabbed

    def grab_past_damage(self) -> int:
        """After a failed grab, goes on to the next good frame. Returns how many grabs failed, or 0 at the end."""
        unread = self._packet_counts.frames - self._count if self._real.isOpened() and not self._is_remote else 0
        return next((failures for failures in range(1, unread + 1) if self.grab()), 0)

    def retrieve(self, *arguments: Any, **settings: Any) -> tuple[bool, Any]:
        is_retrieved, image = self._real.retrieve(*arguments, **settings)
        if is_retrieved and self._may_be_stale and image.ndim == 3:
            last, self._last_sample = self._last_sample, _sample(image)
            is_suspect = not self._is_remote if last is None else np.array_equal(last, image[SAMPLED])
            if is_suspect and (frame := self._by_ffmpeg()) and frame.interlaced_frame and probes.garbles_interlaced():
                image[:] = self._converted(frame, {}, image.shape[:2])
        if is_retrieved and image.ndim == 3 and (frame := self._frame_of_another_format()):
            conversion = {}
            with contextlib.suppress(NotExact):
                conversion = probes.swscale_settings(probes.Look.of(frame))
            image[:] = self._converted(frame, conversion, image.shape[:2])
        return is_retrieved, image

    def read(self, *arguments: Any, **settings: Any) -> tuple[bool, Any]:
        return self.retrieve(*arguments, **settings) if self.grab() else (False, None)

    def release(self) -> None:
        self._real.release()
        self._key_formats.close()
        self._second_opinion = self._second_frame = None

    @property
    def _count(self) -> int:
        return int(self._real.get(cv2.CAP_PROP_POS_FRAMES))

    @functools.cached_property
    def _packet_counts(self) -> PacketCounts:
        return PacketCounts(self._source)

    def _converted(self, frame: av.VideoFrame, conversion: dict[str, Any], shown_hw: tuple[int, ...]) -> np.ndarray:
        """Shows a frame as the newest OpenCV does: field by field, and scaled to the video's first size."""
        return probes.to_bgr(frame, self._reformatter, conversion, probes.orientation_of(self._real), shown_hw)

    def _frame_of_another_format(self) -> av.VideoFrame | None:
        """Returns FFmpeg's frame if OpenCV has misread its format. Until that changes, only key frames are decoded."""
        if self._has_one_format:
            return None
        seen, due = self._formats_seen, max(self._count + MAX_HELD_FRAMES - self._looked_at, 0)
        self._looked_at += due
        seen += dict.fromkeys(name for name in itertools.islice(self._key_formats, due) if name and name not in seen)
        frame = self._by_ffmpeg() if len(seen) > 1 else None
        return frame if frame and frame.format.name != seen[0] else None

    def _by_ffmpeg(self) -> av.VideoFrame | None:
        """Has FFmpeg decode the frame that was grabbed last, or the last one that it finds before that."""
        if self._second_opinion is None or self._second_count > self._count:
            self._second_opinion, self._second_count = _frames(self._source), 0
        while self._second_count < self._count:
            self._second_frame = next(self._second_opinion, self._second_frame)
            self._second_count += 1
        return self._second_frame


class PacketCounts:
    """Counts a file's packets, to tell whether OpenCV has failed to read a frame at a pause, at damage or at the end.

    `frames` is the number of the video's packets that begin within the file's first `size` bytes.
    """

    def __init__(self, source: Source, size: float = math.inf) -> None:
        self._others_before, others, file = array("q", [0]), 0, AsFile(source)
        with contextlib.suppress(av.FFmpegError, IndexError), open_container(file.path, headers_only=True) as container:
            index = video_tracks(container)[0].index
            for packet in container.demux():
                if packet.stream_index != index:
                    others += 1
                elif packet.size and not packet.is_discard and (packet.pos or 0) < size:
                    self._others_before.append(others)
        self.frames = len(self._others_before) - 1
        self._others_before.append(others)

    def failures_at_pause(self, frames: int) -> int:
        """Returns how many reads may fail between this many frames and the next, in an intact file.

        OpenCV gives a read up after so many packets of other streams, as where only the sound goes on.
        """
        setting = os.environ.get(ATTEMPTS_VARIABLE, "")
        limit = int(setting) if setting.isdecimal() else DEFAULT_ATTEMPTS
        within_reach = self._others_before[frames : frames + MAX_HELD_FRAMES + 2]
        return (within_reach[-1] - within_reach[0]) // max(limit, 1) if within_reach else 0


def _sample(image: np.ndarray | None) -> np.ndarray | None:
    return None if image is None else image[SAMPLED].copy()


def _frames(source: Source) -> Generator[av.VideoFrame, None, None]:
    for packet in _packets(source):
        with contextlib.suppress(av.FFmpegError):
            yield from packet.decode()


def _key_frame_formats(source: Source) -> Generator[str, None, None]:
    """Yields the name of each key frame's pixel format, and an empty name for every other packet."""
    for packet in _packets(source):
        try:
            yield decode_alone(cast(av.VideoStream, packet.stream), packet).format.name if packet.is_keyframe else ""
        except Damaged:
            yield ""


def _packets(source: Source) -> Iterator[av.Packet]:
    file = AsFile(source)
    with contextlib.suppress(av.FFmpegError, IndexError), open_container(file.path, headers_only=True) as container:
        if (stream := video_tracks(container)[0]).codec_context:
            yield from container.demux(stream)


def read_video(
    video: VideoFile, first_number: int, run_frames: int, is_wanted: Callable[[], bool]
) -> Generator[Event, None, None]:
    """Yields the sampled frames from `first_number` to the end of the file, while `is_wanted` holds.

    It decodes from the start, because OpenCV's seeking can land on another frame. A lost frame keeps its number.
    """
    run: list[tuple[np.ndarray, Position]] = []
    near_end, unsure = ([NearEnd(video.index, video)], UNSURE_FRAMES) if video.is_recent else ([], 0)

    def finished_run(before: float = math.inf) -> Iterator[Event]:
        """Hands out the run's frames whose numbers lie below `before`."""
        if count := sum(position.number < before for _, position in run):
            images, positions = zip(*run[:count], strict=True)
            del run[:count]
            yield Decoded(video.index, Pictures.from_bgr(*images), positions)

    def last_runs() -> list[Event]:
        return [*finished_run(number - unsure), *near_end, *finished_run()]

    frames_at_opening = functools.cache(lambda: PacketCounts(video.path, video.size).frames)
    # The capture has YOLOv5's number of threads, which decides how damage is hidden and which frames are lost to it.
    capture, clock, picker = MendedCapture(video.path), Clock(video), Picker(video.sampling.from_frame(first_number))
    spare, number, stopped_early = SpareFrames(), 0, False
    try:
        while not picker.is_over:
            if not is_wanted():
                return
            if video.has_grown() and number >= frames_at_opening():  # It may have met the end, and taken half a packet.
                break
            if not capture.grab():
                if not (failures := capture.grab_past_damage()):
                    break
                yield from (*last_runs(), Problem(video.index, f"damaged at frame {number}"))
                number += failures
            stamp_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
            if picker.wants(number, seconds := clock.seconds_of(stamp_ms / 1000)):
                if (image := spare.retrieve(capture)) is None:
                    stopped_early = True
                    break
                if run and run[0][0].shape != image.shape:
                    yield from finished_run()
                frames_read = int(capture.get(cv2.CAP_PROP_POS_FRAMES))
                run.append((image, Position(number, seconds, frames_read, stamp_ms, picker.passed)))
            number += 1
            if len(run) >= run_frames + unsure or (run and run[0][1].number == first_number):  # The first comes alone.
                yield from finished_run(number - unsure)
    except cv2.error:
        stopped_early = True
    finally:
        capture.release()
    if picker.is_over:
        yield from finished_run()
    else:
        yield from (*last_runs(), *near_end, *closing_events(video, number, stopped_early))


def closing_events(video: VideoFile, frames: int, stopped_early: bool = False) -> list[Event]:
    cause = video.flaw(frames, stopped_early)
    return [Problem(video.index, cause, "some" if frames else "all")] if cause else []
