"""Fetches one playlist, key or segment whole, within limits of time and size."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import NamedTuple, TypeVar

import requests

from yolo_dali.live.web import Hopeless, WebClient, body_of
from yolo_dali.runtime.threads import start_daemon

T = TypeVar("T")

MAX_PLAYLIST_BYTES, MAX_SEGMENT_BYTES = 16 << 20, 256 << 20
PLAYLIST_MARK = re.compile(rb"(\xef\xbb\xbf)?#EXTM3U")
TS_MARK, TS_PACKET_BYTES = b"\x47", 188
POLL_SECONDS = 0.05


class Reply(NamedTuple):
    """`head` has been taken from the body already."""

    response: requests.Response
    head: bytes
    rest: Iterator[bytes]

    @property
    def is_playlist(self) -> bool:
        return bool(PLAYLIST_MARK.match(self.head))

    def chunks(self) -> Iterator[bytes]:
        return itertools.chain([self.head], self.rest)


def begin(client: WebClient, url: str, byte_range: str | None = None) -> Reply:
    """Reads enough to tell a playlist."""
    response = client.get(url, byte_range)
    head, body = b"", body_of(response)
    while len(head) < 10 and (chunk := next(body, b"")):
        head += chunk
    return Reply(response, head, body)


def finish(reply: Reply, span: range | None = None) -> bytes:
    """Cuts the span out itself, as a server may send more than was asked."""
    headers, data = reply.response.headers, bytearray()
    limit = MAX_PLAYLIST_BYTES if reply.is_playlist else MAX_SEGMENT_BYTES
    sent_from = re.match(r"bytes (\d+)", headers.get("Content-Range", ""))
    unwanted = span.start - (int(sent_from[1]) if sent_from else 0) if span else 0
    if unwanted < 0:
        raise ConnectionError("the server sent other bytes than were asked for")
    with contextlib.closing(reply.response):
        for chunk in reply.chunks():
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


def in_time(hang_up: Callable[[], None], work: Callable[[], T], seconds: float, wants_out: Callable[[], bool]) -> T:
    """Does the work on a thread that nobody has to wait for, not even the exit. `hang_up` makes it end."""
    deadline, (thread, outcome) = time.monotonic() + seconds, start_daemon("web request", work)
    while not wait([outcome], POLL_SECONDS).done:
        if wants_out() or time.monotonic() > deadline:
            hang_up()
            thread.join(POLL_SECONDS)
            raise Hopeless(f"no answer within {seconds:g} s")
    thread.join()
    return outcome.result()
