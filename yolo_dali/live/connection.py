"""One connection to a source, as whole video packets that arrive in time."""

import contextlib
import errno
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator

import av
import av.container.core

from yolo_dali.live import gateway, hls, rtsp_relay, tls
from yolo_dali.live.address import is_hls
from yolo_dali.live.feed import Feed, duration_slack
from yolo_dali.live.login import credentials_of
from yolo_dali.live.web import is_web
from yolo_dali.runtime.forks import WhileNeeded
from yolo_dali.video.capture import capture_options, open_container, open_with_pyav, transport_options, video_tracks
from yolo_dali.video.demux import across_joins

LEAP_SECONDS = 1e9
MAX_PROBE_SECONDS = 5.0
MAX_PACKET_GAP_SECONDS = 10.0  # A longer step is a jump of the clock.
# FFmpeg would fetch what a playlist refers to without our checks.
ALL_BUT_PLAYLISTS = ",".join(sorted(av.formats_available - {"hls", "dash"}))
# A playlist from the gateway names only the gateway. On a kept connection, a lost segment makes FFmpeg abort.
GATEWAY_OPTIONS = {"format_whitelist": f"{ALL_BUT_PLAYLISTS},hls", "http_proxy": "none", "http_persistent": "0"}
BARE_JPEG_FORMATS = ("image2", "jpeg_pipe")


class _Clock(threading.local):
    """Leaps ahead for a thread of ours that has to stop, and tells every other thread the true time.

    That ends the thread's PyAV call. PyAV's `timeout` alone would start anew with each packet, even with those of a
    stream that began late, which never reach Python.
    """

    monotonic: Callable[[], float] = staticmethod(time.monotonic)

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


_clock, _pyav = _Clock(), vars(av.container.core)


@WhileNeeded
def clock_lent() -> Iterator[None]:
    """Gives PyAV the clock that `interrupted_when` needs."""
    _pyav["time"] = _clock
    yield
    _pyav["time"] = time


@contextlib.contextmanager
def interrupted_when(wants_out: Callable[[], bool]) -> Iterator[None]:
    """Ends this thread's PyAV call once `wants_out` is true, which it must stay. The container needs a `timeout`."""
    leaps = itertools.count(1)
    _clock.monotonic = lambda: time.monotonic() + (LEAP_SECONDS * next(leaps) if wants_out() else 0)
    try:
        yield
    finally:
        _clock.monotonic = time.monotonic


class Connection:
    """`packets` ends where the source does. It raises `ConnectionError` or FFmpeg's error at an outage."""

    def __init__(self, feed: Feed, target: str, is_file: bool) -> None:
        self._feed, self._is_file = feed, is_file
        self._give_up_at = math.inf
        self.shortfall = ""  # Set if a recording ends without an error, but sooner than it says.
        self._played_seconds: defaultdict[int, float] = defaultdict(float)
        self._last_seconds: dict[int, float] = {}
        self._fetcher: hls.Fetcher | None = None
        probe_microseconds = int(1e6 * min(feed.timeout_seconds / 2, MAX_PROBE_SECONDS))
        self._probing = {"analyzeduration": str(probe_microseconds), "allowed_media_types": "video"}
        with contextlib.ExitStack() as self._resources:
            self.container = open_container(target) if is_file else self._open(target)
            if not video_tracks(self.container):
                self.container.close()
                raise ConnectionError("it holds no video stream")
            self._resources = self._resources.pop_all()
        self.stream = video_tracks(self.container)[0]
        self.is_hls = self.container.format.name == "hls"
        self.seconds = (self.container.duration or 0) / av.time_base
        # A live stream may declare a duration too, but it has no size, and does not start over when it is reopened.
        self.is_recording = is_file or bool(self.seconds and (self.is_hls or (self.container.size or 0) > 0))
        self._demuxed = self.container.demux()
        video = across_joins(iter(self._next_video_packet, None), self.container.format.name)
        self.packets = self._paced(video if is_file else self._vouched_for(video))

    def from_key_frame(self) -> Iterator[av.Packet]:
        """Returns the packets from the next key frame on. A file may start without one."""
        return itertools.dropwhile(lambda packet: not (self._is_file or packet.is_keyframe), self.packets)

    def close(self) -> None:
        self.packets.close()
        del self._demuxed
        with self._resources, contextlib.suppress(av.FFmpegError):  # A broken connection cannot take its leave.
            self.container.close()

    @property
    def _outage(self) -> str:
        return self._fetcher.outage if self._fetcher else ""

    def _wants_out(self) -> bool:
        is_late = time.monotonic() > self._give_up_at
        return self._feed.group.stopped or is_late or bool(self._outage)

    def _open(self, url: str) -> av.container.InputContainer:
        timeout, options = self._feed.timeout_seconds, capture_options() or transport_options(live=True)
        start = time.monotonic()
        self._resources.enter_context(clock_lent())
        try:
            with interrupted_when(self._wants_out):
                return self._open_with_login(url, options)
        except av.FFmpegError as error:
            if self._fetcher and (failure := self._outage or self._fetcher.last_failure):
                raise ConnectionError(failure) from None
            if time.monotonic() - start >= timeout:  # RTSP reports a timeout as invalid data.
                raise ConnectionError(f"no answer within {timeout:g} s") from None
            is_vague = isinstance(error, av.InvalidDataError) or error.errno == errno.EIO
            if is_vague and not self._fetcher and tls.is_checked(url, options):
                raise ConnectionError(f"{error.strerror}; its certificate may not be trusted") from None
            raise

    def _open_with_login(self, url: str, options: dict[str, str]) -> av.container.InputContainer:
        login, open_url = self._feed.login, self._open_on_web if is_web(url) else self._open_with_ffmpeg
        try:
            if login.suits_ffmpeg:
                return open_url(url, options)
        except (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError):
            if not credentials_of(url):
                raise
            login.refused()
        if is_web(url):
            return self._open_by_gateway(url, options)
        address = self._resources.enter_context(rtsp_relay.logged_in(self._feed, url, options))
        try:
            return self._open_with_ffmpeg(address, options if address == url else options | {"rtsp_transport": "tcp"})
        except (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError):
            raise login.refused() from None

    def _open_by_gateway(self, url: str, options: dict[str, str]) -> av.container.InputContainer:
        served = self._resources.enter_context(gateway.served(self._feed, url, options))
        self._fetcher = served.fetcher
        settings = self._probing | GATEWAY_OPTIONS
        return open_with_pyav(served.url, container_options=settings, timeout=self._feed.timeout_seconds)

    def _open_on_web(self, url: str, options: dict[str, str]) -> av.container.InputContainer:
        """Opens playlists and snapshots through the gateway, and the rest with FFmpeg. A suffix is only a hint."""
        if not is_hls(url):
            try:
                if (container := self._open_with_ffmpeg(url, options)).format.name not in BARE_JPEG_FORMATS:
                    return container
                container.close()
            except av.FFmpegError as error:
                if error.errno != errno.EINVAL and not isinstance(error, av.InvalidDataError):
                    raise
        return self._open_by_gateway(url, options)

    def _open_with_ffmpeg(self, url: str, options: dict[str, str]) -> av.container.InputContainer:
        rules = tls.Trust.of(options).for_ffmpeg() | ({"format_whitelist": ALL_BUT_PLAYLISTS} if is_web(url) else {})
        options = self._probing | options | rules
        return open_with_pyav(url, container_options=options, timeout=self._feed.timeout_seconds)

    def _next_video_packet(self) -> av.Packet | None:
        """Returns None at the source's end. Packets of sound or data do not put off the timeout."""
        timeout = self._feed.timeout_seconds
        self._give_up_at = math.inf if self._is_file else time.monotonic() + timeout
        try:
            with interrupted_when(self._wants_out):
                for packet in self._demuxed:
                    if self._wants_out():
                        break
                    if packet.size:
                        self._count_played_seconds(packet)
                        if packet.stream_index == self.stream.index:
                            self._feed.expect_pictures()
                            return packet
                else:
                    if not self._outage:
                        return None
        except av.FFmpegError as error:
            if not isinstance(error, av.error.ExitError) and not self._outage:
                raise
        self._feed.group.check()
        raise ConnectionError(self._outage or f"no video for {timeout:g} s")

    def _count_played_seconds(self, packet: av.Packet) -> None:
        if not self.seconds or (seconds := _seconds_of(packet)) is None:
            return
        index, length = packet.stream_index, float((packet.duration or 0) * packet.time_base)
        step = seconds + length - self._last_seconds.get(index, seconds)
        starts_anew = abs(step) >= MAX_PACKET_GAP_SECONDS or (step < 0 and packet.is_keyframe)
        self._played_seconds[index] += length if starts_anew else step
        self._last_seconds[index] = seconds + length

    def _vouched_for(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Yields each packet once the next or a proper end has come, since a broken connection flushes out half."""
        held = None
        try:
            for packet in packets:
                if held:
                    yield held
                held = packet
        except (av.FFmpegError, ConnectionError):
            # Without a size, even a proper end comes as an error or as silence. Only the duration tells.
            if self.is_recording or not held or not self._feed.slot.is_finite:
                raise
        if not held or not self._feed.slot.is_finite:
            return
        missing_seconds = self.seconds - max(self._played_seconds.values(), default=self.seconds)
        if missing_seconds > duration_slack(self.seconds):
            self.shortfall = f"it stopped short of its {self.seconds:.0f} s"
        if not self.is_recording and (held.is_corrupt or abs(missing_seconds) > duration_slack(self.seconds)):
            raise ConnectionError(self.shortfall or "its frames stopped")  # A stream longer than it says is live.
        yield held

    def _paced(self, packets: Iterator[av.Packet]) -> Generator[av.Packet]:
        for packet in packets:
            if self._feed.paced and (seconds := _seconds_of(packet)) is not None:
                self._feed.pace(seconds)
            self._feed.heard_at = time.monotonic()
            yield packet


def _seconds_of(packet: av.Packet) -> float | None:
    ticks = packet.pts if packet.dts is None else packet.dts
    return None if ticks is None else float(ticks * packet.time_base)
