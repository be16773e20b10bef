"""Keeps one source connected, for as long as the loader lives."""

from __future__ import annotations

import logging
import random
import time
from dataclasses import dataclass

import av
import cv2

from yolo_dali.decode.capture import open_container, open_with_pyav
from yolo_dali.decode.demux import codec_of
from yolo_dali.decode.events import Decoder
from yolo_dali.gpu.card import CARD_FAILURES, Card, cause_of
from yolo_dali.live.address import Address, Kind
from yolo_dali.live.feed import Feed
from yolo_dali.live.mailbox import Mailbox, Slot
from yolo_dali.live.nvdec_feed import play_with_nvdec
from yolo_dali.live.opencv_feed import open_with_opencv, play_with_opencv

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.25, 5.0
MAX_PROBE_SECONDS = 5.0

log = logging.getLogger("yolo_dali")


@dataclass
class Camera:
    """`card` is the card that decodes, or the reason why none does."""

    address: Address
    mailbox: Mailbox
    slot: Slot
    card: Card | str
    vid_stride: int
    timeout_seconds: float

    def run(self) -> None:
        try:
            self._stay_connected()
        except Exception as error:
            self.slot.disconnect(ended=True, failure=error)

    def _stay_connected(self) -> None:
        slot, delay = self.slot, FIRST_RETRY_SECONDS
        while True:
            cause = self._play_once()
            if not slot.has_started:
                raise AssertionError(f"Failed to open {self.address.shown}: {cause or 'it gives no frames'}")
            if slot.is_finite:
                if cause:
                    log.warning("%s stopped at frame %d: %s", self.address.shown, slot.decoded, cause)
                slot.disconnect(ended=True)
                return
            if slot.connected:
                log.warning("%s is lost (%s); reconnecting", self.address.shown, cause or "its frames stopped")
                delay = FIRST_RETRY_SECONDS
            slot.disconnect()
            # Jitter keeps the cameras of one restarted server from all calling at once.
            self.mailbox.crew.sleep(delay * random.SystemRandom().uniform(0.75, 1))
            delay = min(2 * delay, LAST_RETRY_SECONDS)

    def _play_once(self) -> str:
        """Returns why the connection failed, or nothing if it just ended.

        Only the cause leaves here: the libraries' exceptions quote the address, password and all.
        """
        try:
            self._play(Feed(self.mailbox.crew, self.slot, self.vid_stride, self.timeout_seconds))
        except av.error.ExitError:
            return self._silence
        except av.FFmpegError as error:
            return str(error.strerror)
        except cv2.error as error:
            return f"OpenCV failed ({error.err})"
        except ConnectionError as error:
            return str(error)
        return ""

    def _play(self, feed: Feed) -> None:
        kind, target = self.address.kind, self.address.resolve()
        reason, held_frames, await_key_frame = "OpenCV reads local cameras", 0, False
        is_finite = kind is Kind.FILE
        if kind is not Kind.DEVICE:
            # PyAV goes first even where OpenCV will decode: it names the cause of a failure,
            # and waiting for a dead camera inside OpenCV would hold up all the others.
            with self._open(kind, target) as container:
                if not container.streams.video:
                    raise ConnectionError("it holds no video stream")
                stream = container.streams.video[0]
                # A source that was live stays live, whatever is served in its place during an outage.
                is_finite = (is_finite or bool(container.duration)) and not self.slot.has_started
                feed.paced = not self.mailbox.buffered if is_finite else container.format.name == "hls"
                card = self.card
                reason = card if isinstance(card, str) else self._try_nvdec(feed, card, container, is_finite)
                if not reason:
                    return
                if not is_finite:
                    held_frames = 1 + (stream.codec_context.reorder_depth if stream.codec_context else 0)
                    await_key_frame = codec_of(stream) != "h264"  # FFmpeg's H.264 decoder waits by itself.
                    feed.frames = 0

        self.slot.decoder = Decoder("opencv", reason, feed.frames)
        capture = open_with_opencv(feed, kind, target)
        try:
            if not capture.isOpened():
                raise ConnectionError(
                    "no such camera, or it is busy" if kind is Kind.DEVICE else "OpenCV cannot open it"
                )
            feed.describe(capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT) if is_finite else None)
            play_with_opencv(feed, capture, held_frames, await_key_frame)
        finally:
            capture.release()

    def _open(self, kind: Kind, target: str) -> av.container.InputContainer:
        if kind is Kind.FILE:
            return open_container(target)
        probe_microseconds = int(1e6 * min(self.timeout_seconds / 2, MAX_PROBE_SECONDS))
        options = {"analyzeduration": str(probe_microseconds)}
        if target.startswith("rtsp"):
            options |= {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
        start = time.monotonic()
        try:
            return open_with_pyav(target, container_options=options, timeout=self.timeout_seconds)
        except av.FFmpegError:
            if time.monotonic() - start < self.timeout_seconds:
                raise
            raise ConnectionError(self._silence) from None  # RTSP reports a timeout as invalid data.

    @property
    def _silence(self) -> str:
        return f"no answer within {self.timeout_seconds:g} s"

    def _try_nvdec(self, feed: Feed, card: Card, container: av.container.InputContainer, is_finite: bool) -> str:
        """Plays the connection out, or returns why OpenCV has to."""
        stream = container.streams.video[0]
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        count = stream.frames or round((container.duration or 0) / av.time_base * fps)
        feed.describe(fps, count if is_finite else None)
        self.slot.decoder = Decoder("nvdec")
        try:
            play_with_nvdec(feed, card, container)
        except CARD_FAILURES as failure:
            return cause_of(failure)
        return ""
