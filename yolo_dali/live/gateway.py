"""Serves a web source to OpenCV on the loopback address, so that every connection out is made by our client.

OpenCV takes TLS settings only from the environment, and before 5.1 checks neither HLS segments nor IP addresses.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import wait
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from yolo_dali.live import download, tls
from yolo_dali.live.feed import Feed
from yolo_dali.live.hls import Fetcher
from yolo_dali.live.playlist import Playlist
from yolo_dali.live.web import WebClient, is_web
from yolo_dali.sources.finding import suffix_of
from yolo_dali.video.capture_options import capture_options

HOST = "127.0.0.1"
PASSED_HEADERS = ("Accept-Ranges", "Content-Length", "Content-Range", "Content-Type")
# FFmpeg wants a segment's suffix to fit its format, and takes "ts" for MP4 too.
KEPT_SUFFIXES = ("aac", "ac3", "eac3", "ec3", "m3u8", "m4s", "mp3", "mp4", "vtt", "webvtt")


@contextlib.contextmanager
def address_for_opencv(feed: Feed, target: str) -> Iterator[str]:
    """What OpenCV may open in the target's place. Raises if that would be an unchecked server."""
    options = capture_options()
    if obstacle := _why_opencv_cannot_reach_us(options) if is_web(target) else "only OpenCV can read this stream":
        if tls.is_checked(target, options):
            raise ConnectionError(f"its certificate cannot be checked: {obstacle}; tls_verify;0 skips the check")
        yield target
        return
    with (
        contextlib.closing(WebClient(target, options, feed.timeout_seconds)) as client,
        _Gateway(feed, client, target) as gateway,
    ):
        serving = feed.group.spawn(gateway.serve)
        try:
            yield gateway.url
        except ConnectionError as error:
            raise ConnectionError(gateway.fetcher.outage or gateway.failure or str(error)) from None
        finally:
            gateway.is_done = True
            wait([serving])
    if gateway.fetcher.outage:
        raise ConnectionError(gateway.fetcher.outage)


def _why_opencv_cannot_reach_us(options: dict[str, str]) -> str:
    if "http" not in options.get("protocol_whitelist", "http").split(","):
        return "protocol_whitelist has to include http"
    is_exempt = not {HOST, "*"}.isdisjoint(re.split("[, ]", os.environ.get("no_proxy", "")))
    if (options.get("http_proxy") or os.environ.get("http_proxy")) and not is_exempt:
        return f"no_proxy has to include {HOST}"
    return ""


class _Gateway(ThreadingTCPServer):
    """It answers only to names that it gave out, which other users of the machine cannot guess."""

    daemon_threads, timeout = True, download.POLL_SECONDS

    def __init__(self, feed: Feed, client: WebClient, target: str) -> None:
        super().__init__((HOST, 0), _Handler)
        self._client, self._target, self.failure, self.is_done = client, target, "", False
        self.fetcher = Fetcher(feed, client, self._wants_out)
        self._group, self._key = feed.group, secrets.token_bytes()
        self._references: dict[str, dict[str, str]] = {}  # By playlist, the URL behind each of our paths.
        self.source_path = self._path_of(target, re.sub(r"\W", "", _suffix(target)))
        self.url = f"http://{HOST}:{self.server_address[1]}{self.source_path}"

    def serve(self) -> None:
        while not self._wants_out():
            self.handle_request()
        self.socket.close()  # With the next, this ends a read that OpenCV is waiting in.
        self._client.close()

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
    server: _Gateway

    def do_GET(self) -> None:
        with contextlib.suppress(OSError):  # OpenCV hangs up whenever it seeks.
            if not (url := self.server.url_behind(self.path)):
                self.send_error(404)
            elif self.server.is_a_stream(url):
                self._pass_on_source(url)
            else:
                self._send_part(url)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _pass_on_source(self, url: str) -> None:
        try:
            reply = self.server.fetcher.begin(url, self.headers["Range"])
        except ConnectionError as error:
            self.server.failure = str(error)
            return self.send_error(502)
        if isinstance(reply, Playlist):
            return self._send_playlist(url, reply)
        with contextlib.closing(reply.response) as response:
            passed = ("Content-Type",) if "Content-Encoding" in response.headers else PASSED_HEADERS
            self._begin(response.status_code, {key: response.headers[key] for key in passed if key in response.headers})
            self.wfile.writelines(reply.chunks())

    def _send_part(self, url: str) -> None:
        fetched = self.server.fetcher.fetch(url)
        if isinstance(fetched, Playlist):
            self._send_playlist(url, fetched)
        elif fetched:
            self._begin(200, {"Content-Length": str(len(fetched))})
            self.wfile.write(fetched)
        else:
            self.send_error(404)

    def _send_playlist(self, url: str, playlist: Playlist) -> None:
        text = self.server.rewritten(url, playlist)
        self._begin(200, {"Content-Length": str(len(text)), "Content-Type": "application/vnd.apple.mpegurl"})
        self.wfile.write(text)

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()


def _suffix(url: str) -> str:
    return suffix_of(re.split("[?#]", url)[0])
