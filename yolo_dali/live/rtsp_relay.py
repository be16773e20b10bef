"""Logs in to an RTSP camera where FFmpeg cannot, or would not say that the login was refused."""

import contextlib
import io
import itertools
import re
import secrets
import socket
from collections.abc import Iterator
from concurrent.futures import wait
from urllib.parse import urlsplit

from yolo_dali.live.feed import Feed
from yolo_dali.live.login import Credentials, credentials_of, without_login
from yolo_dali.live.tls import Trust
from yolo_dali.live.web import LOOPBACK, in_time, plain_errors, shut_down

DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322}
MAX_MESSAGE_BYTES = 2**20


@contextlib.contextmanager
def logged_in(feed: Feed, url: str, options: dict[str, str]) -> Iterator[str]:
    """Tries an RTSP URL's login, if it has one. Gives what FFmpeg can open: the URL, or a relay on the loopback."""
    if url.partition(":")[0].lower() not in DEFAULT_PORTS or not (credentials := credentials_of(url)):
        yield url
        return
    with contextlib.closing(camera := _Camera(feed, without_login(url), credentials, Trust.of(options))):
        in_time(camera.close, camera.try_login, feed.timeout_seconds, lambda: feed.group.stopped)
        if not feed.login.needs_sha:
            camera.close()  # FFmpeg makes a connection of its own.
            yield url
            return
        with socket.create_server((LOOPBACK, 0)) as listener:
            # Other users of the machine cannot guess this name.
            name = f"rtsp://{LOOPBACK}:{listener.getsockname()[1]}/{secrets.token_hex()}"
            relaying = feed.group.spawn("RTSP relay", _relay, feed, listener, name, camera)
            try:
                yield name
            finally:
                shut_down(listener)
                camera.close()
                wait([relaying])


class _Camera:
    """One connection, on which each request gets the login. One thread may send while another receives."""

    def __init__(self, feed: Feed, url: str, credentials: Credentials, trust: Trust) -> None:
        self._feed, self.url, self._credentials, self._trust = feed, url, credentials, trust
        self._socket: socket.socket | None = None
        self._offers: list[str] = []
        self._counts, self._request, self._may_repeat = itertools.count(1), b"", False

    def try_login(self) -> None:
        with plain_errors():
            parts = urlsplit(self.url)
            address = parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]
            self._socket = socket.create_connection(address, self._feed.timeout_seconds)
            if parts.scheme == "rtsps":
                self._socket = self._trust.context().wrap_socket(self._socket, server_hostname=parts.hostname)
            self._replies = _messages(self._socket.makefile("rb"))
            self.send(f"DESCRIBE {self.url} RTSP/1.0\r\nCSeq: 0\r\nAccept: application/sdp\r\n\r\n".encode())
            next(self.replies(), None)
            self._socket.settimeout(None)

    def send(self, message: bytes, is_repeat: bool = False) -> None:
        assert self._socket
        if line := re.match(rb"(\w+) (\S+) RTSP/1.0\r\n", message):
            self._request, self._may_repeat = message, not is_repeat
            request = line[1].decode(), line[2].decode(errors="replace"), next(self._counts)
            if answer := self._feed.login.answer(self._offers, self._credentials, *request):
                message = line[0] + f"Authorization: {answer}\r\n".encode() + message[line.end() :]
        self._socket.sendall(message)

    def replies(self) -> Iterator[bytes]:
        """Yields the camera's messages. At a challenge, it sends the last request again with the login, once."""
        for message in self._replies:
            if not re.match(rb"RTSP/1.0 401" if self._may_repeat else rb"RTSP/1.0 40[13]", message):
                yield message
            elif self._may_repeat:
                self._offers = re.findall(r"(?im)^www-authenticate:(.*?)\r?$", message.decode(errors="replace"))
                self._counts = itertools.count(1)
                self.send(self._request, is_repeat=True)
            else:
                raise self._feed.login.refused()

    def close(self) -> None:
        if self._socket:
            shut_down(self._socket)
            self._socket.close()


def _relay(feed: Feed, listener: socket.socket, name: str, camera: _Camera) -> None:
    """Serves the first client that knows the name, until either side hangs up."""

    def send_requests() -> None:
        with contextlib.closing(camera), contextlib.suppress(OSError):
            for request in itertools.chain([first], requests):
                camera.send(request.replace(name.encode(), camera.url.encode()))

    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as client, client.makefile("rb") as reader:
                client.settimeout(feed.timeout_seconds)
                if name.encode() not in (first := next(requests := _messages(reader), b"")):
                    continue
                client.settimeout(None)
                sending = feed.group.spawn("RTSP requests", send_requests)
                try:
                    for reply in camera.replies():
                        client.sendall(reply)
                    return
                finally:
                    shut_down(client)
                    wait([sending])


def _messages(reader: io.BufferedReader) -> Iterator[bytes]:
    """Yields the requests or replies, and the packets that travel between them."""
    while message := reader.read(4):
        if message.startswith(b"$"):
            yield message + reader.read(int.from_bytes(message[2:]))
            continue
        while not message.endswith((b"\r\n\r\n", b"\n\n")):
            if not (line := reader.readline(MAX_MESSAGE_BYTES)) or len(message) > MAX_MESSAGE_BYTES:
                return
            message += line
        length = re.search(rb"(?im)^content-length: *(\d{1,6})", message)
        yield message + reader.read(int(length[1]) if length else 0)
