"""An annotated video: encoded in stretches, and written so that it plays wherever the writing stops."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, TypeAlias

import av
import numpy as np

from yolo_dali.encode.encoder import DEFAULT_CODEC, NOMINAL_RATE, SQUARE, Encoder, EncoderRefusal
from yolo_dali.live.connection import MAX_PROBE_SECONDS
from yolo_dali.video.capture import open_container, video_tracks
from yolo_dali.video.demux import pixel_aspect_of

Encoded: TypeAlias = Encoder | None  # The encoder holds the packets to write. Without pictures there is none.

# MP4 holds a frame's duration in 31 bits. That is 6.6 hours on the fine clock, and 24 days on the coarse one.
FINE_TICKS_PER_SECOND, COARSE_TICKS_PER_SECOND, LONGEST_FRAME_TICKS = 90_000, 1_000, 2**31 - 2
# The file grows by fragments of a second, and closing makes it an ordinary MP4. A delayed header suits any encoder.
MUXER_OPTIONS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "1000000", "flush_packets": "1"}
WRITE_BYTES = 2**20
HURRIED_THREADS = 4  # One thread falls behind frames that come one at a time, and would keep the end waiting.


class Form(NamedTuple):
    """What a video takes over from its source, besides the pictures and their times."""

    pixel_aspect: Fraction = SQUARE
    may_pause_for_long: bool = False

    @classmethod
    def of_file(cls, path: str, shown_hw: tuple[int, int]) -> Form:
        with contextlib.suppress(av.FFmpegError, IndexError), open_container(path) as container:
            stream, seconds = video_tracks(container)[0], (container.duration or math.inf) / av.time_base
            is_turned = bool(stream.codec_context) and stream.codec_context.width == shown_hw[0] != shown_hw[1]
            pixel_aspect = pixel_aspect_of(stream) ** (-1 if is_turned else 1)
            return cls(pixel_aspect, seconds * FINE_TICKS_PER_SECOND > LONGEST_FRAME_TICKS)
        return cls(may_pause_for_long=True)


class Movie:
    """Call `stretch` in order, start what it returns in order on any threads, and `write` the results in order.

    `form` is called once, on one of those threads. `refusal` says why the encoder makes no file, if it makes none.
    """

    def __init__(
        self, path: Path, codec: str, period_seconds: float, is_live: bool, form: Callable[[], Form] = Form
    ) -> None:
        self.path, self.refusal = path, ""
        self._codec, self._period_seconds, self._is_live = codec, period_seconds, is_live
        self._form = functools.cache(form)
        self._numbers, self._untimed = itertools.count(), deque[float]()
        self._is_stitched = codec == DEFAULT_CODEC and not is_live
        self._size_hw: tuple[int, ...] = ()
        self._sole_encoder: Encoder | None = None
        self._sole_encoder_lock = threading.Lock()  # After a failure, `close` can come while a stretch runs.
        self._next_turn = threading.Event()
        self._next_turn.set()
        self._file: _File | None = None
        self._is_closed = False

    def stretch(self, seconds: Sequence[float], pictures: Iterable[np.ndarray]) -> Callable[[], Encoded]:
        """Returns the work of encoding these BGR pictures, which it takes one by one."""
        frames = zip(list(map(self.number_for, seconds)), pictures, strict=True)
        return self.open_stretch(frames, HURRIED_THREADS if self._is_live else 1)

    def number_for(self, seconds: float) -> int:
        """Counts the next frame, which is shown at this time."""
        self._untimed.append(seconds)
        return next(self._numbers)

    def open_stretch(
        self, frames: Iterator[tuple[int, np.ndarray]], threads: int = HURRIED_THREADS
    ) -> Callable[[], Encoded]:
        """Does what `stretch` does, for frames that are still to come. Each has its number from `number_for`."""
        turn, self._next_turn = self._next_turn, threading.Event()
        return functools.partial(self._encode, frames, threads, turn, self._next_turn)

    def write(self, encoded: Encoded) -> None:
        if encoded is None or self._is_closed:
            return
        try:
            with self._naming_the_file():
                self._file = self._file or _File(self.path, encoded.stream, self._timeline.time_base)
                while encoded.packets:
                    while self._untimed:  # A sole encoder goes on meanwhile, and adds the packets of later stretches.
                        self._timeline.add(self._untimed.popleft())
                    self._file.write(self._timeline.timed(encoded.packets.popleft()))
        except BaseException:
            self._is_closed = True
            if self._file:
                with contextlib.suppress(OSError, av.FFmpegError):  # Closing meets the same failure again.
                    self._file.close()
            raise

    def close(self) -> None:
        try:
            if self._file and self._sole_encoder and not self._is_closed:
                with self._sole_encoder_lock:
                    self._sole_encoder.flush()
                self.write(self._sole_encoder)
        finally:
            was_closed, self._is_closed = self._is_closed, True
            file, self._file, self._sole_encoder = self._file, None, None
            if file and not was_closed:
                with self._naming_the_file():
                    file.close()

    @functools.cached_property
    def _timeline(self) -> _Timeline:
        is_coarse = self._is_live or self._form().may_pause_for_long
        return _Timeline(self._period_seconds, COARSE_TICKS_PER_SECOND if is_coarse else FINE_TICKS_PER_SECOND)

    def _encode(
        self, frames: Iterator[tuple[int, np.ndarray]], threads: int, turn: threading.Event, next_turn: threading.Event
    ) -> Encoded:
        with contextlib.ExitStack() as own_turn:
            own_turn.callback(next_turn.set)
            try:
                first = next(frames, None)  # This is often a camera's whole stretch, so it is drawn before the wait.
            finally:
                turn.wait()
            if first is None or self._is_closed or self.refusal:
                return None
            self._size_hw = self._size_hw or first[1].shape[:2]
            settings = self._codec, self._size_hw, self._is_live, self._form().pixel_aspect, threads
            try:
                if self._is_stitched:
                    next_turn.set()  # The next stretch needs only the size and the form.
                    encoder = Encoder(*settings)
                else:
                    own_turn.enter_context(self._sole_encoder_lock)
                    encoder = self._sole_encoder = self._sole_encoder or Encoder(*settings)
            except EncoderRefusal as refusal:
                self.refusal = str(refusal)
                return None
            for number, picture in itertools.chain([first], frames):
                encoder.encode(number, picture)
            if self._is_stitched:
                encoder.flush()
            return encoder

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error


class _Timeline:
    """Keeps each frame's time in the file. The times start at 0, and rise strictly."""

    def __init__(self, period_seconds: float, ticks_per_second: int) -> None:
        self.time_base = Fraction(1, ticks_per_second)
        self._ticks_per_second = ticks_per_second
        self._period = min(round(period_seconds * ticks_per_second), LONGEST_FRAME_TICKS)
        self._ticks = array("q")
        self._origin_seconds = 0.0

    def add(self, seconds: float) -> None:
        if not self._ticks:
            self._origin_seconds = seconds
            self._ticks.append(0)
            return
        step = round((seconds - self._origin_seconds) * self._ticks_per_second) - self._ticks[-1]
        if step < -self._ticks_per_second:  # The clock was set back. Catching up would squeeze all that follows.
            step = self._duration(len(self._ticks) - 1)
            self._origin_seconds = seconds - (self._ticks[-1] + step) / self._ticks_per_second
        self._ticks.append(self._ticks[-1] + min(max(step, 1), LONGEST_FRAME_TICKS))

    def timed(self, packet: av.Packet) -> av.Packet:
        """Replaces the packet's frame numbers with their times."""
        shown = packet.pts or 0
        decoded = shown if packet.dts is None else packet.dts
        packet.pts, packet.duration, packet.time_base = self._ticks[shown], self._duration(shown), self.time_base
        packet.dts = self._ticks[decoded] if decoded >= 0 else decoded * self._duration(0)
        return packet

    def _duration(self, number: int) -> int:
        if number + 1 < len(self._ticks):
            return self._ticks[number + 1] - self._ticks[number]
        return self._period or (self._ticks[number] // number if number else self._ticks_per_second // NOMINAL_RATE)


class _File:
    def __init__(self, path: Path, template: av.VideoStream, time_base: Fraction) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._raw = path.open("wb", buffering=0)  # FFmpeg would read a name as a URL.
        options = MUXER_OPTIONS | {"video_track_timescale": str(time_base.denominator)}
        self._container = av.open(self._raw, "w", "mp4", container_options=options, buffer_size=WRITE_BYTES)
        self._stream = self._container.add_stream_from_template(template, opaque=True, time_base=time_base)
        if template.codec_context.codec.canonical_name == "hevc":
            self._stream.codec_context.codec_tag = "hvc1"  # Apple's players refuse FFmpeg's default, hev1.
        self._whole_bytes = 0

    def write(self, packet: av.Packet) -> None:
        packet.stream = self._stream
        self._container.mux_one(packet)
        self._whole_bytes = self._raw.tell()

    def close(self) -> None:
        with self._raw:
            try:
                self._container.close()
            except (OSError, av.FFmpegError):
                with contextlib.suppress(OSError):
                    self._raw.truncate(self._whole_bytes)  # Players stop with an error at half a fragment.
                raise


class Pace:
    """Frames can arrive in bursts, and cameras misstate their rate. So the arrivals and the rate bound each other."""

    def __init__(self, is_recording: bool) -> None:
        self._is_recording, self._number, self._seconds = is_recording, 0, -math.inf

    def seconds_of(self, number: int, arrived_at: float, fps: float) -> float:
        if self._is_recording:  # A file's frames arrive as fast as they are taken.
            return number / fps
        by_rate = self._seconds + (number - self._number) / fps
        self._number = number
        self._seconds = min(max(by_rate, arrived_at), arrived_at + MAX_PROBE_SECONDS)
        return self._seconds
