"""Serves a web source on the loopback address, so that every connection out is made by our client.

OpenCV always needs that: it takes TLS settings only from the environment, and before 5.1 checks neither HLS segments
nor IP addresses. PyAV needs it for HLS, for snapshot URLs, and for a login that it cannot answer.
"""

from __future__ import annotations

import contextlib
import hmac
import itertools
import re
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from yolo_dali.live import rtsp_relay, tls
from yolo_dali.live.feed import Feed
from yolo_dali.live.hls import Body, Fetcher, Playlist
from yolo_dali.live.web import LOOPBACK, POLL_SECONDS, WebClient, is_web, proxy_for
from yolo_dali.runtime.threads import start_daemon
from yolo_dali.sources.content import JPEG_START, MAX_MJPEG_FRAME_BYTES, is_animated
from yolo_dali.sources.finding import suffix_of
from yolo_dali.video.capture import capture_options

SNAPSHOTS_PER_SECOND = 5  # A camera encodes each one on demand, and more would slow its other work.
PASSED_HEADERS = ("Accept-Ranges", "Content-Length", "Content-Range", "Content-Type")
# FFmpeg wants a segment's suffix to fit its format, and takes "ts" for MP4 too.
KEPT_SUFFIXES = ("aac", "ac3", "eac3", "ec3", "m3u8", "m4s", "mp3", "mp4", "vtt", "webvtt")


@contextlib.contextmanager
def address_for_opencv(feed: Feed, target: str) -> Iterator[str]:
    """Gives the address that OpenCV may open for the target. Raises if its certificate would go unchecked."""
    options = capture_options()
    if obstacle := _why_opencv_cannot_reach_us(options) if is_web(target) else "only OpenCV can read this stream":
        if tls.is_checked(target, options):
            raise ConnectionError(f"its certificate cannot be checked: {obstacle}; tls_verify;0 skips the check")
        with rtsp_relay.logged_in(feed, target, options) as address:  # OpenCV would not tell of a refused login.
            yield address
        return
    with served(feed, target, options) as gateway:
        try:
            yield gateway.url
        except ConnectionError as error:
            raise ConnectionError(gateway.fetcher.outage or gateway.fetcher.last_failure or str(error)) from None
    if gateway.fetcher.outage:
        raise ConnectionError(gateway.fetcher.outage)


@contextlib.contextmanager
def served(feed: Feed, target: str, options: dict[str, str]) -> Iterator[Gateway]:
    with (
        contextlib.closing(WebClient(target, options, feed.timeout_seconds, feed.login)) as client,
        Gateway(feed, client, target) as gateway,
    ):
        serving = feed.group.spawn("web gateway", gateway.serve)
        try:
            yield gateway
        finally:
            gateway.is_done = True
            wait([serving])


def _why_opencv_cannot_reach_us(options: dict[str, str]) -> str:
    if "http" not in options.get("protocol_whitelist", "http").split(","):
        return "protocol_whitelist has to include http"
    return f"no_proxy has to include {LOOPBACK}" if proxy_for(f"http://{LOOPBACK}", options) else ""


class Gateway(ThreadingTCPServer):
    """An HTTP server that answers only to names that it gave out, which other users of the machine cannot guess."""

    timeout = POLL_SECONDS

    def __init__(self, feed: Feed, client: WebClient, target: str) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self._client, self._target, self.is_done = client, target, False
        self.fetcher = Fetcher(feed, client, self._wants_out)
        self._group, self._key = feed.group, secrets.token_bytes()
        self._replying: list[threading.Thread] = []
        self._references: dict[str, dict[str, str]] = {}  # For each playlist, it maps our paths to their URLs.
        self.source_path = self._path_of(target, re.sub(r"\W", "", _suffix(target)))
        self.url = f"http://{LOOPBACK}:{self.server_address[1]}{self.source_path}"

    def serve(self) -> None:
        while not self._wants_out():
            self.handle_request()
        self.socket.close()  # Closing the socket and the client ends a read that OpenCV is waiting in.
        self._client.close()
        for thread in self._replying:
            thread.join(3 * POLL_SECONDS)  # A client that never reads or asks must not hold the camera up.

    def process_request(self, request: Any, client_address: Any) -> None:
        thread, _ = start_daemon("web reply", self.process_request_thread, request, client_address)
        self._replying = [*filter(threading.Thread.is_alive, self._replying), thread]

    def snapshots(self, url: str) -> Iterator[bytes]:
        asked_at = time.monotonic()
        try:
            while True:
                time.sleep(max(asked_at + 1 / SNAPSHOTS_PER_SECOND - time.monotonic(), 0))
                if self._wants_out():
                    return
                asked_at, picture = time.monotonic(), self.fetcher.fetch_once(url)
                if not (isinstance(picture, bytes) and picture.startswith(JPEG_START)):
                    raise ConnectionError("it no longer answers with a JPEG")
                yield picture
        except ConnectionError as error:
            self.fetcher.outage = str(error)

    def url_behind(self, path: str) -> str | None:
        if path == self.source_path:
            return self._target
        return next((urls[path] for urls in self._references.values() if path in urls), None)

    def is_a_stream(self, url: str) -> bool:
        return url == self._target and not self._references

    def rewritten(self, url: str, playlist: Playlist) -> bytes:
        urls = {}

        def rename(reference: str) -> str:
            suffix = _suffix(reference)
            path = self._path_of(reference, suffix if suffix in KEPT_SUFFIXES else "ts")
            urls[path] = reference
            return path

        text = playlist.rewritten(rename)
        self._references = self._references | {url: urls}
        return text

    def _path_of(self, url: str, suffix: str) -> str:
        return f"/{hmac.digest(self._key, url.encode(errors='replace'), 'sha256').hex()}.{suffix}"

    def _wants_out(self) -> bool:
        return self.is_done or self._group.stopped


class _Handler(BaseHTTPRequestHandler):
    server: Gateway

    def do_GET(self) -> None:
        with contextlib.suppress(OSError):  # OpenCV hangs up whenever it seeks.
            if not (url := self.server.url_behind(self.path)):
                self.send_error(404)
            elif self.server.is_a_stream(url):
                self._pass_on_source(url)
            else:
                self._send_whole(url, self.server.fetcher.fetch(url))

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _pass_on_source(self, url: str) -> None:
        try:
            body = self.server.fetcher.begin(url, self.headers["Range"])
        except ConnectionError as error:
            self.server.fetcher.last_failure = str(error)
            return self.send_error(502)
        if isinstance(body, Playlist):
            return self._send_whole(url, body)
        with contextlib.closing(body.response) as response:
            if self.headers["Range"] in (None, "bytes=0-") and _is_lone_jpeg(body):
                return self._send_snapshots(url, body.head)
            passed = ("Content-Type",) if "Content-Encoding" in response.headers else PASSED_HEADERS
            self._begin(response.status_code, {key: response.headers[key] for key in passed if key in response.headers})
            self.wfile.writelines(body.chunks())

    def _send_snapshots(self, url: str, first: bytes) -> None:
        """Makes an MJPEG camera of a URL that answers with one JPEG."""
        self._begin(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
        for picture in itertools.chain([first], self.server.snapshots(url)):
            self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(picture))
            self.wfile.write(picture + b"\r\n")

    def _send_whole(self, url: str, fetched: bytes | Playlist) -> None:
        if not fetched:
            return self.send_error(404)
        headers = {"Content-Type": "application/vnd.apple.mpegurl"} if isinstance(fetched, Playlist) else {}
        data = self.server.rewritten(url, fetched) if isinstance(fetched, Playlist) else fetched
        self._begin(200, {"Content-Length": str(len(data))} | headers)
        self.wfile.write(data)

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()


def _is_lone_jpeg(body: Body) -> bool:
    """Reads the first JPEG into the body's head, to see whether another follows."""
    while body.head.startswith(JPEG_START) and not is_animated(body.head) and len(body.head) < MAX_MJPEG_FRAME_BYTES:
        if not (chunk := next(body.rest, b"")):
            return True
        body.head += chunk
    return False


def _suffix(url: str) -> str:
    return suffix_of(re.split("[?#]", url)[0])
