"""An open video file, and what is wrong with it."""

import contextlib
import os
import time
from collections.abc import Iterator
from ctypes import c_char_p, c_int64

import av
import cv2

from yolo_dali.runtime import core
from yolo_dali.runtime.errors import Damaged, NotExact
from yolo_dali.sources.memory import AsFile, Source
from yolo_dali.video.capture import open_container, video_tracks
from yolo_dali.video.demux import across_joins, codec_of
from yolo_dali.video.sampling import Sampling

REMEDY = "install opencv-python 5.1 or newer"
RECENT_SECONDS = 3600  # A file that has not changed for this long is taken to be complete.
INTACT, CUT_OFF = -1, -2

_find_flaw = core.function("find_flaw", c_int64, c_char_p, c_char_p, waits=True)


class VideoFile:
    def __init__(self, index: int, source: Source, sampling: Sampling) -> None:
        self.index, self.sampling, self._file = index, sampling, AsFile(source)
        self.path = path = self._file.path
        self.stream: av.VideoStream | None = None
        self.codec, self.container_name, self.unreadable_because = "unknown", "", ""
        self.stored_hw, self.tick_seconds, self.fps = (0, 0), 0.0, 0.0
        self.start_ticks: int | None = None
        self.is_probed = self.is_recent = self._is_open_ended = self._ends_in_mid_packet = False
        self.tracks = self.size = 0
        with contextlib.suppress(OSError):
            status = os.stat(path)
            self.size = status.st_size
            self.is_recent = isinstance(source, str) and time.time() - status.st_mtime < RECENT_SECONDS
        self.starts_below_zero = False  # A clock that is about to wrap does so. OpenCV 4.13 on shifts it.
        try:
            self.container = open_container(path, headers_only=True)
            # An MP4's index has all that we need of these codecs. The rest takes FFmpeg's trial decoding.
            is_indexed = all(codec_of(each) in ("h264", "hevc", "vp9") for each in video_tracks(self.container)[:1])
            if not (is_indexed and "mp4" in self.container.format.name):
                self.container.close()
                self.container, self.is_probed = open_container(path), True
            self.container_name = self.container.format.name
            self.tracks = len(tracks := video_tracks(self.container))
            self.stream = stream = tracks[0]  # OpenCV takes the first, not the best.
        except av.FFmpegError as error:
            self.unreadable_because = str(error.strerror).lower()
        except IndexError:
            self.unreadable_because = "it holds no video stream"
        else:
            self.codec = codec_of(stream)
            self.starts_below_zero = (self.container.start_time or 0) < 0
            self.start_ticks, self.tick_seconds = stream.start_time, float(stream.time_base or 0)
            self.fps = float(stream.average_rate or stream.guessed_rate or 0)
            if stream.codec_context:
                self.stored_hw = (stream.codec_context.height, stream.codec_context.width)

    def close(self) -> None:
        """Frees PyAV's objects now. They form cycles, and would otherwise wait for the garbage collector."""
        if self.container_name:
            self.container.close()
        self.stream = None

    @property
    def has_plain_stamps(self) -> bool:
        """Whether every version of OpenCV counts the file's timestamps from the stream's start."""
        return self.start_ticks is not None and not self.starts_below_zero

    @property
    def may_grow(self) -> bool:
        """Whether the file's packets have run out at a place where a recorder may yet add more."""
        return self.is_recent and self._is_open_ended

    def has_grown(self) -> bool:
        """Returns whether the file is larger than when it was opened."""
        with contextlib.suppress(OSError):
            return self.is_recent and os.path.getsize(self.path) > self.size
        return False

    def packets(self) -> Iterator[av.Packet]:
        assert self.stream
        packets = across_joins(self.container.demux(self.stream), self.container_name)
        declared, count = self.stream.frames, 0
        try:
            for packet in packets:
                # In a file that has grown, FFmpeg may have met the end and taken half a packet.
                if self.is_recent and (packet.pos or 0) >= self.size:
                    break
                if packet.is_corrupt and not next(packets, av.Packet()).size:
                    self._ends_in_mid_packet = True
                    raise NotExact("its last packet is incomplete")
                count += bool(packet.size)
                yield packet
        except (av.FFmpegError, IndexError):  # PyAV raises IndexError for a stream that appears late.
            raise Damaged("the container cannot be read on") from None
        self._is_open_ended = count != declared

    def flaw(self, frames: int, stopped_early: bool) -> str:
        """Returns what is wrong with the file, if anything is, given the number of frames that were found."""
        if not frames:
            return self._why_no_frames()
        if stopped_early:
            return f"damaged at frame {frames}; the rest is not read"
        cut_off = f"cut off at frame {frames}" if self._ends_in_mid_packet else ""
        return damage_in(self.path, self.container_name, frames) or cut_off

    def _why_no_frames(self) -> str:
        if self.unreadable_because:
            return f"it cannot be opened: {self.unreadable_because}"
        if self.codec == "av1":
            return f"OpenCV {cv2.__version__} gives no frames for this AV1 video; {REMEDY}"
        return f"OpenCV gives no frames for its {self.codec} video"


def damage_in(path: str, container_name: str, frames: int) -> str | None:
    """Says how a file that gave so many frames is cut off or damaged, if its container's structure shows that.

    Demuxers pass over a broken stretch with no word, and intact files overstate their frame counts and durations.
    A file that ends exactly between two parts looks whole, as does one with damage inside a single frame.
    """
    flaw = _find_flaw(os.fsencode(path), container_name.partition(",")[0].encode())
    if flaw == INTACT:
        return None
    if flaw == CUT_OFF:
        return f"cut off or damaged at frame {frames}"
    return f"damaged near byte {flaw:,}; {frames} frames were found, and others may be lost"
