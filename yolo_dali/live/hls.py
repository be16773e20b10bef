"""Fetches all of an HLS stream for FFmpeg, which would not check each certificate, nor tell of a lost segment."""

import contextlib
import itertools
import re
import time
import urllib.request
from collections.abc import Callable, Iterator

import requests

from yolo_dali.live.feed import Feed
from yolo_dali.live.login import LoginRefused
from yolo_dali.live.web import POLL_SECONDS, ErrorStatus, Hopeless, WebClient, body_of, in_time, joined
from yolo_dali.runtime.logs import log

BARE = r"^[^#\n].*"
REFERENCE = re.compile(rf'{BARE}|(?<=URI=")[^"\n]+', re.MULTILINE)
BYTE_RANGE = re.compile(r'(?:^#EXT-X-BYTERANGE:|,BYTERANGE="|BYTERANGE=")(\d{1,20})(?:@(\d{1,20}))?"?')
MAX_PLAYLIST_BYTES, MAX_SEGMENT_BYTES = 16 << 20, 256 << 20
PLAYLIST_MARK = re.compile(rb"(\xef\xbb\xbf)?#EXTM3U")
TS_MARK, TS_PACKET_BYTES = b"\x47", 188
RETRY_PAUSES_SECONDS = (0.0, 0.2, 0.8)
GONE_STATUSES = (404, 410)


class Playlist:
    """Each reference becomes a whole URL, as FFmpeg does not see where we were redirected.

    A byte range moves into the URL's fragment, so that FFmpeg takes it for a file, and asks for no ranges itself.
    """

    def __init__(self, data: bytes, url: str) -> None:
        self._text = "\n".join(_resolved(data.decode("utf-8-sig", "replace"), url)) + "\n"
        self.is_finished = "#EXT-X-ENDLIST" in self._text
        self.keys_and_headers = set(self._find(r'^#EXT-X-(?:KEY|MAP):.*?URI="([^"\n]+)'))
        first_number = int(next(iter(self._find(r"^#EXT-X-MEDIA-SEQUENCE:(\d{1,20})")), 0))
        segments = self._find(BARE) if "#EXTINF" in self._text else []
        self.numbers = {segment: number for number, segment in enumerate(segments, first_number)}

    def rewritten(self, rename: Callable[[str], str] = str) -> bytes:
        return REFERENCE.sub(lambda found: rename(found[0]), self._text).encode()

    def _find(self, pattern: str) -> list[str]:
        return re.findall(pattern, self._text, re.MULTILINE)


def span_of(url: str) -> range | None:
    found = re.search(r"#bytes=(\d+)-(\d+)$", url)
    return range(int(found[1]), int(found[2])) if found else None


def _resolved(text: str, base: str) -> Iterator[str]:
    segment_fragment, segment_end = "", 0
    for line in map(str.strip, re.split("[\r\n]", text)):
        fragment = ""
        if not line.startswith("#") and line:
            fragment, segment_fragment = segment_fragment, ""
        elif found := BYTE_RANGE.search(line):
            is_for_segment = line.startswith("#EXT-X-BYTERANGE")
            start = int(found[2]) if found[2] else segment_end if is_for_segment else 0
            line, fragment = line.replace(found[0], ""), f"#bytes={start}-{start + int(found[1])}"
            if is_for_segment:
                segment_fragment, segment_end = fragment, start + int(found[1])
                continue
        if reference := REFERENCE.search(line):
            with contextlib.suppress(ValueError):  # A malformed one fails when it is fetched.
                url = joined(base, reference[0].partition("#")[0]) + fragment
                line = line[: reference.start()] + url + line[reference.end() :]
        yield line


class Body:
    """The body of a reply. Enough of it has been read into `head` to tell whether it is a playlist."""

    def __init__(self, response: requests.Response) -> None:
        self.response, self.head, self.rest = response, b"", body_of(response)
        while len(self.head) < 10 and (chunk := next(self.rest, b"")):
            self.head += chunk
        self.is_playlist = bool(PLAYLIST_MARK.match(self.head))

    def chunks(self) -> Iterator[bytes]:
        return itertools.chain([self.head], self.rest)

    def read(self, span: range | None = None) -> bytes:
        """Reads all of it, within a limit. It cuts the span out itself, as a server may send more than was asked."""
        headers, data = self.response.headers, bytearray()
        limit = MAX_PLAYLIST_BYTES if self.is_playlist else MAX_SEGMENT_BYTES
        sent_from = re.match(r"bytes (\d+)", headers.get("Content-Range", ""))
        unwanted = span.start - (int(sent_from[1]) if sent_from else 0) if span else 0
        if unwanted < 0:
            raise ConnectionError("the server sent other bytes than were asked for")
        with contextlib.closing(self.response):
            for chunk in self.chunks():
                data += chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)
                if len(data) > limit:
                    raise Hopeless(f"a reply is longer than {limit >> 20} MiB")
                if span and len(data) >= len(span):
                    return bytes(data[: len(span)])
        has_marked_end = "Content-Length" in headers or "Transfer-Encoding" in headers
        is_cut_ts = data[:1] == data[TS_PACKET_BYTES : TS_PACKET_BYTES + 1] == TS_MARK and len(data) % TS_PACKET_BYTES
        if not data or (not has_marked_end and (span or is_cut_ts)):
            raise ConnectionError("a download stopped short")
        return bytes(data)


class Fetcher:
    """Once `outage` is set, nothing more is fetched, and the caller has to raise it."""

    def __init__(self, feed: Feed, client: WebClient, wants_out: Callable[[], bool]) -> None:
        self.outage = self.last_failure = ""
        self._feed, self._client, self._wants_out = feed, client, wants_out
        self._playlists: dict[str, Playlist] = {}
        self._next_numbers: dict[str, int] = {}  # The segment that each playlist should be asked for next.

    def begin(self, url: str, byte_range: str | None = None) -> Playlist | Body:
        """Asks for the source, which may turn out not to be a playlist."""

        def work() -> Playlist | Body:
            body = Body(self._client.get(url, byte_range))
            return Playlist(body.read(), body.response.url) if body.is_playlist else body

        found = in_time(self._client.hang_up, work, self._feed.timeout_seconds, self._wants_out)
        return self._note(url, found) if isinstance(found, Playlist) else found

    def fetch(self, url: str) -> bytes | Playlist:
        """Fetches a playlist, key or segment, with retries. Returns no bytes if it is lost."""
        self._warn_of_missed_segments(url)
        if self.outage or self._feed.failed_segments.get(url):
            return b""
        try:
            fetched = self._with_retries(url)
        except ConnectionError as error:
            self._give_up(url, error)
            return b""
        return self._note(url, fetched) if isinstance(fetched, Playlist) else fetched

    def _note(self, url: str, playlist: Playlist) -> Playlist:
        self._playlists = self._playlists | {url: playlist}
        return playlist

    def _warn_of_missed_segments(self, url: str) -> None:
        for name, playlist in self._playlists.items():
            if not playlist.is_finished and (number := playlist.numbers.get(url)) is not None:
                if (missed := number - self._next_numbers.get(name, number)) > 0:
                    self._warn_of_loss(f"{missed} left the playlist before their turn")
                self._next_numbers[name] = number + 1

    def _with_retries(self, url: str) -> bytes | Playlist:
        for pause_seconds in RETRY_PAUSES_SECONDS:
            try:
                return self.fetch_once(url)
            except (Hopeless, LoginRefused):
                raise
            except ConnectionError:
                retry_at = time.monotonic() + pause_seconds
                while time.monotonic() < retry_at and not self._wants_out():
                    time.sleep(POLL_SECONDS)
                if self._wants_out():
                    raise
        return self.fetch_once(url)

    def fetch_once(self, url: str) -> bytes | Playlist:
        if url.startswith("data:"):
            return _inline(url)

        def work() -> bytes | Playlist:
            span = span_of(url)
            body = Body(self._client.get(url, f"bytes={span.start}-{span.stop - 1}" if span else None))
            data = body.read(span)
            return Playlist(data, body.response.url) if body.is_playlist else data

        return in_time(self._client.hang_up, work, self._feed.timeout_seconds, self._wants_out)

    def _give_up(self, url: str, error: ConnectionError) -> None:
        """Skips a failed segment, or sets `outage`. A recording's segment gets a second try unless it is gone."""
        self.last_failure, failed = str(error), self._feed.failed_segments
        owner = next((playlist for playlist in self._playlists.values() if url in playlist.numbers), None)
        is_needed = url in self._playlists or any(url in each.keys_and_headers for each in self._playlists.values())
        is_gone = isinstance(error, ErrorStatus) and error.status in GONE_STATUSES
        if is_needed or self._feed.group.stopped or isinstance(error, LoginRefused):
            may_skip = False
        elif owner and owner.is_finished:
            may_skip = failed[url] = is_gone or (self._feed.slot.has_started and url in failed)
        else:
            may_skip = not isinstance(error, Hopeless)
        if may_skip:
            self._warn_of_loss(f"number {owner.numbers[url]}: {error}" if owner else f"a whole variant: {error}")
        else:
            self.outage = str(error)

    def _warn_of_loss(self, cause: str) -> None:
        log.warning("%s lost segments, and goes on without their frames (%s)", self._feed.slot.shown_address, cause)


def _inline(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url) as data:
            return bytes(data.read())
    except (OSError, ValueError):
        raise Hopeless("its playlist holds a malformed key") from None
