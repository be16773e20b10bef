"""Keeps one source connected and playing, for as long as the loader has it."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import av
import cv2

from yolo_dali.decoders.events import Decoder, Session
from yolo_dali.decoders.fallback import FIRST_CHOICE, Situation, attempt, start, successor
from yolo_dali.device import captures
from yolo_dali.live.address import Address, Kind, is_hls
from yolo_dali.live.catch_up import in_runs
from yolo_dali.live.connection import Connection
from yolo_dali.live.feed import Feed
from yolo_dali.live.gateway import address_for_opencv
from yolo_dali.live.login import LOCKOUT_SECONDS, MAX_REFUSALS, Login
from yolo_dali.live.mailbox import Slot
from yolo_dali.live.opencv_feed import MayBeGarbled, play_directly
from yolo_dali.render.pictures import Pictures
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.errors import Damaged, Interrupted, NotExact, Retouched, Unreadable
from yolo_dali.runtime.logs import log
from yolo_dali.video.capture import why_opencv_must_read
from yolo_dali.video.demux import pixel_aspect_of
from yolo_dali.video.packet import IN_ANY_PLACE, Packet
from yolo_dali.video.tags import decode_alone

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.25, 5.0
STUTTER_FRAMES, MAX_STUTTERS = 8, 3  # A stream that breaks off this soon after each key frame is made that way.
USUAL_CAMERA_RATE = 30


@dataclass
class Camera:
    address: Address
    slot: Slot
    placement: Placement
    vid_stride: int
    timeout_seconds: float
    may_start_late: bool
    _stopped_short_at: int = -1
    _early_end: str = ""
    _failed_segments: dict[str, bool] = field(default_factory=dict, repr=False)
    _login: Login = field(default_factory=Login)

    def run(self) -> None:
        try:
            with captures.watching() if self.placement.card else contextlib.nullcontext():
                self._stay_connected()
        except Exception as error:
            self.slot.disconnect(ended=True, failure=error)

    def _stay_connected(self) -> None:
        slot, delay = self.slot, FIRST_RETRY_SECONDS
        while True:
            cause = self._play_once()
            self.slot.group.check()
            error = cause or ("its frames stopped" if slot.has_started else "it gives no frames")
            if not slot.has_started:
                if not self.may_start_late:
                    raise Unreadable(f"Failed to open {self.address.shown}: {error}")
                if self.address.kind is Kind.FILE:
                    log.warning("%s is skipped: %s", self.address.shown, error)
                    slot.disconnect(error, ended=True)
                    return
                if not slot.error:
                    log.warning("%s is down (%s); retrying", self.address.shown, error)
            elif self.address.kind is Kind.FILE or (slot.is_finite and not cause):
                self._warn_of_early_end(cause)
                slot.disconnect(self._early_end, ended=True)
                return
            elif slot.connected:
                log.warning("%s is lost (%s); reconnecting", self.address.shown, error)
                delay = FIRST_RETRY_SECONDS
            slot.disconnect(error)
            if self._login.refusals >= MAX_REFUSALS:
                log.warning("%s: %s. The next try is in %.0f minutes", self.address.shown, error, LOCKOUT_SECONDS / 60)
                slot.group.sleep(LOCKOUT_SECONDS)
                self._login.refusals = 0
            # Jitter keeps the cameras of one restarted server from all calling at once.
            self.slot.group.sleep(delay * random.SystemRandom().uniform(0.75, 1))
            delay = min(2 * delay, LAST_RETRY_SECONDS)

    def _warn_of_early_end(self, cause: str) -> None:
        if cause:
            self._early_end = cause
            log.warning("%s stopped at frame %d: %s", self.address.shown, self.slot.decoded, cause)

    def _play_once(self) -> str:
        """Returns why the connection failed, or nothing if it just ended.

        Only the cause leaves here: the libraries' exceptions quote the address, password and all.
        """
        feed = Feed(
            self.slot.group, self.slot, self.vid_stride, self.timeout_seconds, self._failed_segments, self._login
        )
        try:
            self._play(feed)
        except av.FFmpegError as error:
            return str(error.strerror)
        except cv2.error as error:
            return f"OpenCV failed ({error.err})"
        except ConnectionError as error:
            return str(error)
        return ""

    def _play(self, feed: Feed) -> None:
        target = self.address.resolve()
        while reason := self._why_only_opencv() or self._play_connection(feed, target):
            try:
                return self._play_with_opencv(feed, target, reason)
            except MayBeGarbled:  # Once the answer is known, it is not raised again.
                self.slot.is_interlaced, feed.frames = _is_interlaced(feed, target), 0

    def _why_only_opencv(self) -> str:
        if self.slot.is_interlaced:
            return ""
        if self.address.kind is Kind.DEVICE:
            return "OpenCV reads local cameras"
        return why_opencv_must_read(live=self.address.kind is not Kind.FILE)

    def _play_with_opencv(self, feed: Feed, target: str, reason: str) -> None:
        self.slot.decoder = Decoder("opencv", reason, self.slot.decoded if self.slot.is_finite else 0)
        feed.frames, feed.paced = 0, is_hls(target)
        if feed.paced and self.slot.is_finite:  # A finished playlist starts over.
            feed.played = self.slot.decoded
        with address_for_opencv(feed, target) as address:
            is_short = play_directly(feed, self.address.kind, address)
        if is_short:
            self._retry_or_end(feed, "it stopped short of its duration")

    def _retry_or_end(self, feed: Feed, shortfall: str) -> None:
        """Retries once at an early end. OpenCV hides errors, so only that tells an outage from a false duration."""
        if feed.frames != self._stopped_short_at:
            self._stopped_short_at = feed.frames
            raise ConnectionError(shortfall)
        self._warn_of_early_end(shortfall)

    def _play_connection(self, feed: Feed, target: str) -> str:
        """Plays the source out, or returns why OpenCV has to open it itself."""
        is_file = self.address.kind is Kind.FILE
        with contextlib.closing(Connection(feed, target, is_file)) as connection:
            stream = connection.stream
            fps = float(stream.average_rate or stream.guessed_rate or 0)
            count = stream.frames or round(connection.seconds * fps)
            feed.paced, self.slot.pixel_aspect = connection.is_hls, pixel_aspect_of(stream)
            feed.describe(fps, count if is_file or connection.seconds else None)
            is_recording = connection.is_recording and self.slot.is_finite
            feed.played = self.slot.decoded if is_recording else 0
            if is_recording and not self.slot.is_interlaced and (reason := why_opencv_must_read(live=False)):
                return reason
            route, unplayed = FIRST_CHOICE, list[av.Packet]()
            while refusal := self._try(route, feed, connection, unplayed):
                situation = Situation.MID_RECORDING if is_recording and feed.frames else Situation.KEY_FRAME
                route = successor(route, refusal, situation, feed.frames)
                if route.name == "opencv":
                    feed.played = self.slot.decoded if is_recording else 0
                    return route.reason
            self._warn_of_early_end(connection.shortfall)
            return ""

    def _try(self, route: Decoder, feed: Feed, connection: Connection, unplayed: list[av.Packet]) -> NotExact | None:
        """Plays the connection out, or returns a lasting refusal. `unplayed` keeps the packets that gave no frame."""
        give_up_at, stutters = math.inf, 0
        while True:
            packets = itertools.chain(unplayed.copy(), connection.packets) if unplayed else connection.from_key_frame()
            unplayed.clear()
            frames_before = feed.frames
            if (first := next(packets, None)) is None:
                return None
            unplayed.append(first)
            kept = itertools.chain([first], _kept(packets, unplayed, feed, frames_before))
            if not (refusal := attempt(play_with, route, feed, self.placement, connection.stream, kept)):
                return None
            # After damage or a new format, a camera keeps its last good frame until the next key frame.
            gave_frames, now = feed.frames > frames_before, time.monotonic()
            give_up_at = math.inf if gave_frames else min(give_up_at, now + self.timeout_seconds)
            may_pass = gave_frames or (isinstance(refusal, (Damaged, Interrupted)) and now < give_up_at)
            is_stutter = isinstance(refusal, Interrupted) and feed.frames - frames_before < STUTTER_FRAMES
            stutters = stutters + 1 if is_stutter else 0
            if connection.is_recording or isinstance(refusal, Retouched) or not may_pass or stutters == MAX_STUTTERS:
                return refusal
            unplayed.clear()


def _is_interlaced(feed: Feed, target: str) -> bool:
    with contextlib.closing(Connection(feed, target, is_file=False)) as connection, contextlib.suppress(Damaged):
        key_packet = next(connection.from_key_frame(), None)
        return key_packet is not None and decode_alone(connection.stream, key_packet).interlaced_frame
    return False


def _kept(
    packets: Iterable[av.Packet], unplayed: list[av.Packet], feed: Feed, frames_before: int
) -> Iterator[av.Packet]:
    """Keeps the packets until they give a frame, as the next key frame may be far away."""
    for packet in packets:
        if feed.frames == frames_before:
            unplayed.append(packet)
        else:
            unplayed.clear()
        yield packet


def play_with(
    route: Decoder, feed: Feed, placement: Placement, stream: av.VideoStream, coded: Iterator[av.Packet]
) -> None:
    """Plays packets that start at a key frame. Raises `NotExact` where the decoder has to stop."""
    slot = feed.slot
    decoder, first_packet, rest, reason = start(route, placement, stream, coded, True, not slot.is_finite)
    packets = itertools.chain([first_packet], rest)
    slot.decoder = Decoder(decoder.name, reason, slot.decoded if reason and slot.is_finite else 0)
    if feed.slot.is_finite or feed.paced:  # These have no backlog.
        runs = ([packet] for packet in packets)
    else:
        runs = in_runs(packets, _tick_seconds(stream), feed.connected_at, feed.slot.catch_up_turn)
    with contextlib.closing(runs):
        first = next(runs, None)
        while first:  # New parameters may need another decoder.
            entry, own_runs, first = first[0], itertools.chain([first], runs), None
            with decoder.session(entry) as session:
                for run in own_runs:
                    if run[0].format is not entry.format:
                        first = run
                        break
                    _play_run(feed, session, run)
                if first or feed.slot.is_finite:
                    _deliver(feed, session.feed([], is_last=True))


def _tick_seconds(stream: av.VideoStream) -> float:
    """Returns the stream's tick. MJPEG over HTTP has none, and by FFmpeg's guess a backlog would look on time."""
    return 1 / USUAL_CAMERA_RATE if stream.container.format.name == "mpjpeg" else float(stream.time_base or 0)


def _play_run(feed: Feed, session: Session, run: list[Packet]) -> None:
    """Decodes a run of packets, and copies out only the frames that a newer one would not replace at once."""
    shown = [packet for packet in run if not packet.is_discarded]
    # Where the decoder holds frames back, the newest to come out is not among the last to go in.
    replaced = 0 if feed.slot.is_buffered or session.owed else max(len(shown) - feed.vid_stride, 0)
    if feed.slot.decoder.is_fallback and not session.owed and not feed.slot.will_be_seen():
        replaced = len(shown)  # Converting takes a core about as long as decoding.
    for packet in shown[replaced:]:
        packet.place = IN_ANY_PLACE
    ready = session.feed(run)
    for _ in range(replaced):
        feed.put(None, feed.heard_at, feed.next_is_due(feed.heard_at, has_picture=False))
    _deliver(feed, ready)


def _deliver(feed: Feed, ready: Pictures | None) -> None:
    for picture in map(ready.only, range(len(ready))) if ready else ():
        if not feed.next_was_played():
            feed.put(picture, feed.heard_at, feed.next_is_due(feed.heard_at))
