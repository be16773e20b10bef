"""Reads one connection with OpenCV."""

from __future__ import annotations

import threading
import time
from collections import deque

import cv2

from yolo_dali.decode.capture import open_capture
from yolo_dali.live.address import Kind
from yolo_dali.live.feed import NO_KEY_FRAME, Feed
from yolo_dali.picture import Picture

DECODER_THREADS = 2  # Each further thread delays every frame by one more.

# OpenCV opens one stream at a time. Queueing here instead lets a thread give up when it is stopped.
_opening = threading.Lock()


def open_with_opencv(feed: Feed, kind: Kind, target: str) -> cv2.VideoCapture:
    if kind is Kind.DEVICE:
        return cv2.VideoCapture(int(target) if target.isdecimal() else target)
    if kind is Kind.FILE:
        return open_capture(target)
    milliseconds = int(1000 * feed.timeout_seconds)
    settings = {
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC: milliseconds,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC: milliseconds,
        cv2.CAP_PROP_N_THREADS: DECODER_THREADS,
    }
    while not _opening.acquire(timeout=0.05):
        feed.crew.check()
    try:
        feed.crew.check()
        return cv2.VideoCapture(target, cv2.CAP_FFMPEG, [item for pair in settings.items() for item in pair])
    finally:
        _opening.release()


def play_with_opencv(feed: Feed, capture: cv2.VideoCapture, held_frames: int, await_key_frame: bool) -> None:
    """Returns when the frames stop.

    When a connection breaks, OpenCV flushes out a half-received frame as if it were whole. So the
    last `held_frames` are held back, until later ones vouch for them.
    """
    for _ in range(feed.frames):  # NVDEC has played these already.
        feed.crew.check()
        capture.grab()
    held: deque[tuple[Picture | None, float, bool]] = deque()
    give_up_at = time.monotonic() + feed.timeout_seconds
    grabbed_at = time.monotonic()
    while capture.grab():
        feed.crew.check()
        if time.monotonic() - grabbed_at >= feed.timeout_seconds:
            return  # The read timed out, and this frame is what was left in the decoder.
        if await_key_frame and capture.get(cv2.CAP_PROP_FRAME_TYPE) != ord("I"):
            if time.monotonic() > give_up_at:
                raise ConnectionError(NO_KEY_FRAME)
            continue
        await_key_frame = False
        feed.pace(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
        at, is_due, picture = time.monotonic(), feed.next_is_due(), None
        if is_due and feed.slot.will_be_seen():
            retrieved, image = capture.retrieve()
            picture = Picture.from_bgr(image) if retrieved else None
        held.append((picture, at, is_due))
        if len(held) > held_frames:
            feed.slot.put(*held.popleft())
        grabbed_at = time.monotonic()
