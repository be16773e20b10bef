"""Video decoding on NVDEC.

This calls the driver directly because wrappers keep each picture's decode status to themselves.
Without it, a damaged picture would pass as exact.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from typing import Any

from yolo_dali.device.engines import DAMAGE_REPORTED_FOR, VideoLimits
from yolo_dali.device.lane import Lane
from yolo_dali.device.recycler import Recycler
from yolo_dali.render.pictures import Damaged, NotExact, Picture, PixelFormat
from yolo_dali.video import cuvid

FRAMES_IN_FLIGHT = 4  # Keeps the engine busy while earlier frames are copied out.
FRAMES_PER_WAIT = 8
MAX_PICTURE_SECONDS, POLL_SECONDS = 10.0, 0.0005

# The driver starts sessions one at a time. Asked for several at once, it holds all back until the last is done.
_starting = threading.Lock()


def video_limits(codec: str) -> VideoLimits:
    caps = cuvid.Capabilities(codec=cuvid.CODECS[codec], chroma=cuvid.CHROMA_420)
    cuvid.call("cuvidGetDecoderCaps", byref(caps))
    if not caps.supported:
        raise NotExact(f"this card does not decode {codec}")
    return VideoLimits(max(caps.engines, 1), (caps.min_height, caps.min_width), (caps.max_height, caps.max_width))


class Nvdec:
    """A `VideoDecoder`. The costly hardware session outlives a run; the parser does not."""

    def __init__(self, lane: Lane, recycler: Recycler, live: bool) -> None:
        self._lane, self._recycler = lane, recycler
        self._live = live
        self.setup: tuple[str, tuple[int, int]] | None = None
        self._parser, self._session = c_void_p(), c_void_p()
        self._session_shape: tuple[int, ...] = ()
        self._surfaces = 0
        self._map_settings = byref(cuvid.MapSettings(progressive=1, stream=lane.handle))
        self._address, self._pitch, self._report = c_ulonglong(), c_uint(), cuvid.DecodeStatus()
        self._ready: list[tuple[int, Picture | None]] = []
        self._failure: Exception | None = None

    def begin(self, codec: str, pixels: PixelFormat) -> None:
        self.end()
        self.setup = (codec, pixels.stored_hw)
        self._pixels = pixels
        self._reports_damage = codec in DAMAGE_REPORTED_FOR  # The others do not reorder frames either.
        self._delay = FRAMES_IN_FLIGHT if self._reports_damage and not self._live else 0
        # The parser sorts the timestamps that it is given, so frames are followed by surface instead.
        self._surface_holds: dict[int, tuple[int, bool]] = {}
        self._unchecked: list[int] = []
        self._settings: cuvid.ParserSettings | None = cuvid.ParserSettings(
            codec=cuvid.CODECS[codec],
            surfaces=1,
            error_threshold=100,  # Pass damaged pictures on, so that their status tells of them.
            display_delay=self._delay,
            on_sequence=cuvid.OnSequence(self._callback(self._on_sequence)),
            on_decode=cuvid.OnDecode(self._callback(self._on_decode)),
            on_display=cuvid.OnDisplay(self._callback(self._on_display)),
        )
        cuvid.call("cuvidCreateVideoParser", byref(self._parser), byref(self._settings))

    def feed(self, data: bytes, number: int, wanted: bool) -> list[tuple[int, Picture | None]]:
        self._feeding = (number, wanted)
        self._parse(cuvid.Packet(cuvid.END_OF_PICTURE, len(data), data))
        return self._take_ready() if self._live or len(self._ready) >= FRAMES_PER_WAIT else []

    def finish(self) -> list[tuple[int, Picture | None]]:
        self._parse(cuvid.Packet(cuvid.END_OF_STREAM))
        if self._unchecked:
            self._check_through(self._unchecked[-1])
        return self._take_ready()

    def close(self) -> None:
        try:
            self.end()
            self._drop_session()
        finally:
            self._lane.close()

    def _parse(self, packet: cuvid.Packet) -> None:
        try:
            # Parsing is brief. The waiting is done in our callbacks, which let go of the lock for it.
            cuvid.call("cuvidParseVideoData", self._parser, byref(packet), brief=True)
        finally:
            if self._failure:
                raise self._failure

    def _take_ready(self) -> list[tuple[int, Picture | None]]:
        if any(picture for _, picture in self._ready):
            self._lane.wait()
        ready, self._ready = self._ready, []
        return ready

    def _callback(self, handler: Callable[[Any], int]) -> Callable[[int, Any], int]:
        """Exceptions cannot cross the driver, so `_parse` raises them afterwards."""

        def guarded(_: int, info: Any) -> int:
            try:
                return 0 if self._failure else handler(info.contents) if info else 1
            except Exception as error:
                self._failure = error
                return 0

        return guarded

    def _on_sequence(self, info: cuvid.SequenceInfo) -> int:
        height, width = self._pixels.stored_hw
        if not info.progressive:
            raise NotExact("the video is interlaced")
        if info.chroma != cuvid.CHROMA_420 or info.extra_luma_bits or info.extra_chroma_bits:
            raise NotExact("the video is not 8-bit 4:2:0 throughout")
        if tuple(info.shown_ltrb) != (0, 0, width, height):
            raise NotExact("the picture changes size, or is cropped at the top or left")
        shape = (info.codec, info.coded_height, info.coded_width, height, width)
        surfaces = info.min_surfaces + self._delay
        if shape != self._session_shape or surfaces > self._surfaces:
            if self._surface_holds:  # Pictures that are still to be shown would go with the session.
                raise NotExact("the stream's parameters change within a run of packets")
            settings = cuvid.DecoderSettings(
                coded_width=info.coded_width,
                coded_height=info.coded_height,
                surfaces=surfaces,
                codec=info.codec,
                chroma=info.chroma,
                flags=cuvid.PREFER_HARDWARE,
                shown_ltrb=(0, 0, width, height),
                output_width=width,
                output_height=height,
                output_surfaces=1,
            )
            with _starting:
                self._drop_session()  # Not sooner, or the piece that is awaited first would lose its turn.
                cuvid.call("cuvidCreateDecoder", byref(self._session), byref(settings))
            self._session_shape, self._surfaces = shape, surfaces
        return self._surfaces

    def _on_decode(self, info: cuvid.PictureInfo) -> int:
        self._check_through(info.surface)  # Reusing a surface would overwrite its status.
        cuvid.call("cuvidDecodePicture", self._session, byref(info))
        if self._reports_damage:
            self._surface_holds[info.surface] = self._feeding
            self._unchecked.append(info.surface)
        return 1

    def _on_display(self, info: cuvid.DisplayInfo) -> int:
        number, wanted = self._surface_holds.get(info.surface, self._feeding)
        self._ready.append((number, self._copy_out(info.surface) if wanted else None))
        return 1

    def _copy_out(self, surface: int) -> Picture:
        height, width = self._pixels.stored_hw
        address, pitch = self._address, self._pitch
        cuvid.call("cuvidMapVideoFrame64", self._session, surface, byref(address), byref(pitch), self._map_settings)
        try:
            self._check_through(surface, is_decoded=True)
            picture = self._recycler.picture(self._pixels)
            self._lane.copy_rows(picture.planes.data_ptr(), address.value, pitch.value, (height * 3 // 2, width))
        finally:
            cuvid.call("cuvidUnmapVideoFrame64", self._session, address, brief=True)
        return picture

    def _check_through(self, surface: int, is_decoded: bool = False) -> None:
        """Checks this picture and all decoded before it, since it may be predicted from any."""
        while surface in self._unchecked:
            status = self._await_status(self._unchecked.pop(0), is_decoded)
            if status in (cuvid.STATUS_ERROR, cuvid.STATUS_CONCEALED):
                raise Damaged("NVDEC found damaged data")
            if status != cuvid.STATUS_SUCCESS:
                raise NotExact(f"NVDEC does not vouch for a picture (status {status})")

    def _await_status(self, surface: int, is_decoded: bool) -> int:
        give_up_at = time.monotonic() + MAX_PICTURE_SECONDS
        while True:
            cuvid.call("cuvidGetDecodeStatus", self._session, surface, byref(self._report), brief=is_decoded)
            if self._report.status != cuvid.STATUS_IN_PROGRESS or time.monotonic() > give_up_at:
                return self._report.status
            time.sleep(POLL_SECONDS)

    def end(self) -> None:
        self._take_ready()
        parser, self._parser = self._parser, c_void_p()
        if parser:
            cuvid.call("cuvidDestroyVideoParser", parser)
        self._settings = self._failure = None

    def _drop_session(self) -> None:
        session, self._session, self._session_shape = self._session, c_void_p(), ()
        self._unchecked = []
        if session:
            self._lane.wait()
            cuvid.call("cuvidDestroyDecoder", session)
