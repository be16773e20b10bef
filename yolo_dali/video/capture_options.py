"""Reads `OPENCV_FFMPEG_CAPTURE_OPTIONS`, which OpenCV applies to every video that it opens."""

import os
import re

VARIABLE = "OPENCV_FFMPEG_CAPTURE_OPTIONS"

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
