"""Fetches HLS playlists and segments for FFmpeg, which would not apply its TLS options to them."""

from __future__ import annotations

import http.client
import io
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from urllib.parse import quote, unquote, urljoin, urlsplit

import av

from yolo_dali.live.tls import Trust
from yolo_dali.video.capture import open_with_pyav

CHUNK_BYTES = 1 << 18
HEADER_OPTIONS = {"user_agent": "User-Agent", "user-agent": "User-Agent", "referer": "Referer"}
REFERENCE = re.compile(r'^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+', re.MULTILINE)


class Fetcher:
    """`failure` says why the last fetch failed. FFmpeg only sees an empty file, and goes on as it can."""

    def __init__(self, options: dict[str, str], timeout_seconds: float, wants_out: Callable[[], bool]) -> None:
        self.failure = ""
        self._options, self._timeout_seconds, self._wants_out = options, timeout_seconds, wants_out
        self._headers = {"User-Agent": "Lavf{}.{}.{}".format(*av.library_versions["libavformat"]), "Accept": "*/*"}
        self._headers |= {header: options[key] for key, header in HEADER_OPTIONS.items() if key in options}
        if "cookies" in options:
            self._headers["Cookie"] = "; ".join(line.partition(";")[0] for line in options["cookies"].splitlines())
        self._headers |= dict(re.findall(r"([^:\s]+):[ \t]*([^\r\n]*)", options.get("headers", "")))
        self._logins = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        self._trust, proxy = Trust.of(options), options.get("http_proxy")
        try:
            context = self._trust.for_python()
        except OSError:
            raise ConnectionError("a certificate file cannot be read") from None
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None),
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPBasicAuthHandler(self._logins),
            urllib.request.HTTPDigestAuthHandler(self._logins),
        )

    def open(self, url: str) -> av.container.InputContainer:
        options = {"http_persistent": "0", "http_multiple": "0"}  # Both need FFmpeg's own connections.
        return open_with_pyav(
            url, format="hls", container_options=options, timeout=self._timeout_seconds, io_open=self._fetch
        )

    def _fetch(self, url: str, flags: int, request: dict[str, str]) -> io.BytesIO:
        try:
            data = self._decrypted(url, request) if url.startswith("crypto+http") else self._download(url, request)
        except av.FFmpegError as error:
            self.failure = str(error.strerror)
        except urllib.error.HTTPError as error:
            self.failure = f"Server returned {error.code}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            self.failure = getattr(cause, "strerror", None) or type(cause).__name__  # The message may quote the URL.
        else:
            self.failure = ""
            return io.BytesIO(data)
        return io.BytesIO()

    def _decrypted(self, url: str, request: dict[str, str]) -> bytes:
        options = self._options | self._trust.for_ffmpeg() | request | {"fflags": "-nobuffer"}
        with open_with_pyav(url, format="data", container_options=options, timeout=self._timeout_seconds) as segment:
            return b"".join(map(bytes, segment.demux()))

    def _download(self, url: str, request: dict[str, str]) -> bytes:
        parts, headers = urlsplit(url), dict(self._headers)
        if parts.scheme not in ("http", "https", "data"):
            raise ConnectionError(0, "its playlist points outside the web")
        place = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        if parts.username:
            self._logins.add_password(None, place.netloc, unquote(parts.username), unquote(parts.password or ""))
        if "end_offset" in request:
            headers["Range"] = f"bytes={request['offset']}-{int(request['end_offset']) - 1}"
        address, data = quote(place.geturl(), safe="%/:=&?~#+!$,;'@()*[]|"), bytearray()
        with self._opener.open(
            urllib.request.Request(address, headers=headers), timeout=self._timeout_seconds
        ) as reply:
            while not self._wants_out() and (chunk := reply.read(CHUNK_BYTES)):
                data += chunk
            if self._wants_out() or getattr(reply, "length", None):
                raise ConnectionError(0, "a download stopped short")
        if data.startswith(b"#EXTM3U") and reply.url != address:  # FFmpeg has not seen the redirection.
            return REFERENCE.sub(lambda found: urljoin(reply.url, found[0]), data.decode()).encode()
        return bytes(data)
