"""Decodes one connection with OpenCV."""

import threading
import time
from collections import deque
from fractions import Fraction
from typing import cast

import cv2
import numpy as np

from yolo_dali.decoders import probes
from yolo_dali.decoders.opencv_video import MendedCapture
from yolo_dali.live.address import Kind
from yolo_dali.live.feed import Feed, duration_slack
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.logs import log

DECODER_THREADS = 2  # Each further thread delays every frame by one more.
OPENCV_TIMEOUT_SECONDS = 30.0  # This is OpenCV's default. One read may have to last until the next key frame.
MAX_REORDERED_FRAMES = 2
MAX_PAUSED_READS = 1000  # They pass over about a day of sound without a picture.

# OpenCV opens one stream at a time. Queueing here instead lets a thread give up when it is stopped.
_opening = threading.Lock()


AnyCapture = cv2.VideoCapture | MendedCapture


class MayBeGarbled(Exception):
    """The first two pictures are the same: a still scene, or interlaced frames that OpenCV has failed to convert."""


def _open(feed: Feed, kind: Kind, target: str, timeout_seconds: float) -> AnyCapture:
    if kind is Kind.DEVICE:
        return cv2.VideoCapture(int(target) if target.isdecimal() else target)
    if kind is Kind.FILE:
        return MendedCapture(target)
    milliseconds = int(1000 * timeout_seconds)
    settings = {
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC: milliseconds,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC: milliseconds,
        cv2.CAP_PROP_N_THREADS: DECODER_THREADS,
    }
    while not _opening.acquire(timeout=0.05):
        feed.group.check()
    try:
        feed.group.check()
        return cv2.VideoCapture(target, cv2.CAP_FFMPEG, [item for pair in settings.items() for item in pair])
    finally:
        _opening.release()


def play_directly(feed: Feed, kind: Kind, target: str) -> bool:
    """Has OpenCV open the source itself. Returns whether it stopped short of a duration that it declares."""
    timeout_seconds = max(feed.timeout_seconds, OPENCV_TIMEOUT_SECONDS)
    capture = _open(feed, kind, target, timeout_seconds)
    try:
        if not capture.isOpened():
            raise ConnectionError("no such camera, or it is busy" if kind is Kind.DEVICE else "OpenCV cannot open it")
        fps, count = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
        across, down = (int(capture.get(name)) for name in (cv2.CAP_PROP_SAR_NUM, cv2.CAP_PROP_SAR_DEN))
        feed.slot.pixel_aspect = Fraction(across, down) if min(across, down) > 0 else Fraction(1)
        is_remote = kind not in (Kind.FILE, Kind.DEVICE)
        feed.describe(fps, count if kind is Kind.FILE or (is_remote and count > 0) else None)
        if is_remote:
            duration = count / fps if feed.slot.is_finite else None
            return _play_remote(feed, cast(cv2.VideoCapture, capture), target, timeout_seconds, duration)
        while capture.grab() or _goes_past_damage(feed, capture):
            feed.group.check()
            feed.pace(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            if not feed.next_was_played():
                feed.put(*_retrieved(feed, capture))
    finally:
        capture.release()
    return False


def _goes_past_damage(feed: Feed, capture: AnyCapture) -> bool:
    if lost := isinstance(capture, MendedCapture) and capture.grab_past_damage():
        log.warning("%s is damaged at frame %d, and goes on", feed.slot.shown_address, feed.frames)
    return bool(lost)


def _play_remote(feed: Feed, real: cv2.VideoCapture, url: str, timeout_seconds: float, duration: float | None) -> bool:
    """Plays a URL, and holds the last frames back until later ones or a proper end vouch for them.

    When a connection breaks, OpenCV flushes out a half-received frame as if it were whole.
    """
    held: deque[tuple[Pictures | None, float, bool]] = deque()
    capture: AnyCapture = MendedCapture(url, real) if duration else real
    may_be_garbled = feed.slot.is_interlaced is None and probes.may_garble_interlaced()
    first_pictures: list[np.ndarray] = []
    held_frames, seconds, last_stamp, longest_step = 1, 0.0, 0.0, 0.0
    # FFmpeg's H.264 decoder waits for a key frame by itself.
    has_started = bool(duration) or capture.get(cv2.CAP_PROP_FOURCC) == cv2.VideoWriter.fourcc(*"h264")
    grabbed_at = time.monotonic()
    while capture.grab() or (duration and _reads_on(feed, capture, grabbed_at + timeout_seconds)):
        feed.group.check()
        if time.monotonic() - grabbed_at >= timeout_seconds:
            break  # The read timed out, and this frame is what was left in the decoder.
        frame_type, now = chr(int(capture.get(cv2.CAP_PROP_FRAME_TYPE))), capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        if now:  # A frame without a stamp has 0. The clock may also start anew, as at a discontinuity of HLS.
            step, last_stamp = max(now - last_stamp, 0), now
            seconds, longest_step = seconds + step, max(longest_step, step)
        if frame_type == "B":
            held_frames = 1 + MAX_REORDERED_FRAMES
        if not (has_started := has_started or frame_type == "I"):
            feed.expect_pictures()
        elif not feed.next_was_played():
            if may_be_garbled and len(first_pictures) < 2:
                first_pictures.append(real.retrieve()[1])
                if len(first_pictures) == 2 and np.array_equal(first_pictures[0], first_pictures[1]):
                    raise MayBeGarbled
            feed.pace(now)
            held.append(_retrieved(feed, capture))
            if len(held) > held_frames:
                feed.put(*held.popleft())
        grabbed_at = time.monotonic()
    if not duration or abs(duration - seconds) > duration_slack(duration) + longest_step:
        return bool(duration)
    while held:
        feed.put(*held.popleft())
    return False


def _reads_on(feed: Feed, capture: AnyCapture, deadline: float) -> bool:
    """Grabs again, as a read also fails where the picture pauses and the sound goes on. At the end all fail at once."""
    for _ in range(MAX_PAUSED_READS):
        if feed.group.stopped or time.monotonic() > deadline:
            break
        if capture.grab():
            return True
    return False


def _retrieved(feed: Feed, capture: AnyCapture) -> tuple[Pictures | None, float, bool]:
    """Counts the frame that was grabbed, and converts it if anyone will see it."""
    at, is_seen, picture = time.monotonic(), feed.slot.will_be_seen(), None
    if (is_due := feed.next_is_due(at, is_seen)) and is_seen:
        was_retrieved, image = capture.retrieve()
        picture = Pictures.from_bgr(image) if was_retrieved else None
    return picture, at, is_due
