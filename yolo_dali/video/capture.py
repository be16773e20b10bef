"""Opens a video with OpenCV or PyAV, under the options that the user has given OpenCV."""

import contextlib
import mmap
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import av
import cv2
import numpy as np

from yolo_dali.sources.memory import AsFile, Source

# Before version 19, PyAV refuses a file whose metadata is not UTF-8 unless it is told otherwise.
LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
UNUSED_OPTIONS = "The demuxer did not use these options"
COVER_RATE = 90_000  # What OpenCV reports for a cover, which has only FFmpeg's default clock.
# A cover picture is a stream too, and is passed over.
NOT_FOOTAGE = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
# The names under which MP4 and ASF keep a cover. Other containers keep theirs after the tracks.
COVER_NAMES = re.compile(rb"covr(?=....data)|" + "WM/Picture".encode("utf-16-le"), re.DOTALL)
VARIABLE = "OPENCV_FFMPEG_CAPTURE_OPTIONS"  # OpenCV applies it to every video that it opens.

# These options decide how the packets travel, and not which frames come of them.
TRANSPORT_KEYS = frozenset(
    """
    rtsp_transport rtsp_flags allowed_media_types min_port max_port reorder_queue_size max_delay
    protocol_whitelist timeout stimeout rw_timeout listen_timeout connect_timeout
    headers user_agent user-agent referer cookies auth_type http_proxy multiple_requests http_persistent http_multiple
    reconnect reconnect_at_eof reconnect_streamed reconnect_on_network_error reconnect_on_http_error reconnect_delay_max
    tls_verify verify verifyhost ca_file cafile cert_file cert key_file key
    buffer_size recv_buffer_size send_buffer_size fifo_size overrun_nonfatal pkt_size rtbufsize tcp_nodelay
    localaddr reuse rtmp_app rtmp_buffer rtmp_conn rtmp_live rtmp_playpath passphrase streamid latency
    """.split()  # noqa: SIM905
)

# FFmpeg's syntax: `key;value|key;value`, with backslashes and single quotes as in a shell.
_ESCAPED = r"\\.|'[^']*'?"
_PAIR = re.compile(rf"((?:{_ESCAPED}|[^;])*+);((?:{_ESCAPED}|[^|])*+)\|?", re.DOTALL)
_PIECE = re.compile(r"\\(.)|'([^']*)'?|[ \n\t\r]+\Z", re.DOTALL)


def open_capture(source: Source, threads: int = 0) -> cv2.VideoCapture:
    """Opens a video by FFmpeg alone, so that OpenCV does not take `%d` or digits for a sequence of images."""
    settings = cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads] if threads else []
    with _plain_name(source) as name:
        capture = cv2.VideoCapture(name, *settings)
        if capture.get(cv2.CAP_PROP_FPS) != COVER_RATE:
            return capture
        with without_cover(name) as uncovered:
            return cv2.VideoCapture(uncovered, *settings)


def open_container(path: str, headers_only: bool = False) -> av.container.InputContainer:
    """Opens a file with PyAV. `headers_only` keeps FFmpeg from decoding the first frames to learn about them."""
    options = transport_options(live=False) | {"fflags": "-genpts"}  # PyAV would add timestamps that OpenCV lacks.
    if headers_only:
        options["codec_whitelist"] = "none"
    with _plain_name(path) as name:
        return open_with_pyav(name, container_options=options)


def open_with_pyav(name: str, **settings: Any) -> av.container.InputContainer:
    # PyAV 19 warns of options that are meant for other protocols, and shows their values, which may be secrets.
    if not warnings.filters or getattr(warnings.filters[0][1], "pattern", "") != UNUSED_OPTIONS:
        warnings.filterwarnings("ignore", UNUSED_OPTIONS, module=__name__)
    return av.open(name, "r", **settings, **LENIENT_METADATA)


def read_image(path: str, flags: int = cv2.IMREAD_COLOR) -> np.ndarray | None:
    with _plain_name(path) as name:
        return cv2.imread(name, flags)


@contextlib.contextmanager
def _plain_name(source: Source) -> Iterator[str]:
    """Gives a name that OpenCV can open. It crashes on one that is not valid UTF-8, so such a file gets a link."""
    file = AsFile(source)
    if (path := file.path).isprintable():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, "file" + os.path.splitext(path)[1])
        os.symlink(os.path.abspath(path), link)
        yield link


def video_tracks(container: av.container.InputContainer) -> list[av.VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & NOT_FOOTAGE]


@contextlib.contextmanager
def without_cover(path: str) -> Iterator[str]:
    """Gives a name by which FFmpeg reads the file with the cover's name misspelt, and so finds no cover."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        spans, start = [], 0
        for at in [found.start() for found in COVER_NAMES.finditer(content)]:
            spans += [(start, at), (at + 2, at + 3)]  # The name's third byte stands in for its first.
            start = at + 1
        parts = (f"subfile,,start,{first},end,{end},,:/dev/fd/{file.fileno()}" for first, end in [*spans, (start, 0)])
        yield "concat:" + "|".join(parts)


def capture_options() -> dict[str, str]:
    """Parses the variable as it is now. As in FFmpeg, the options before a malformed one are kept."""
    text, position, options = os.environ.get(VARIABLE, ""), 0, {}
    while pair := _PAIR.match(text, position):
        key, value = map(_unquoted, pair.groups())
        if not key or not value:
            break
        options[key], position = value, pair.end()
    return options


def transport_options(live: bool) -> dict[str, str]:
    """Returns the options to pass on to PyAV. Without the variable, OpenCV asks RTSP for TCP first."""
    if live and not os.environ.get(VARIABLE):
        return {"rtsp_flags": "prefer_tcp"}
    return {key: value for key, value in capture_options().items() if _is_transport(key, value, live)}


def why_opencv_must_read(live: bool) -> str:
    """Names an option that may change the frames, if one is set. Its value may be a secret."""
    for key, value in capture_options().items():
        if not _is_transport(key, value, live):
            name = re.split(r"[^\w-]", key)[0]  # After a mistyped separator, the key holds a value too.
            return f"{VARIABLE} sets {name}"
    return ""


def _is_transport(key: str, value: str, live: bool) -> bool:
    if key == "fflags":  # A file would lose its first frames; a camera is only joined later.
        return live and value.lstrip("+") == "nobuffer"
    if key == "protocol_whitelist":  # Our probes reach OpenCV as files.
        return "file" in value.split(",")
    return key in TRANSPORT_KEYS


def _unquoted(token: str) -> str:
    return _PIECE.sub(lambda piece: piece[1] or piece[2] or "", token.lstrip(" \n\t\r"))
