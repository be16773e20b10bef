"""What a stream source names, and how to show it without its secrets."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from yolo_dali.sources import VID_FORMATS, VID_FORMATS_WHEN_NAMED, PathLike, read_list, suffix_of

YOUTUBE_HOSTS = ("youtube.com", "www.youtube.com", "m.youtube.com", "youtu.be")
# Any other parameter may be a secret, whatever its name.
HARMLESS_KEYS = frozenset(
    "action cam camera ch channel codec fps profile resolution stream subtype v videocodec".split()  # noqa: SIM905
)
SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
PARAMETER = re.compile(r"([^/?&;=]*)=([^&]*)")

StreamSources = PathLike | int | Sequence[PathLike | int]


class Kind(enum.Enum):
    DEVICE = enum.auto()
    FILE = enum.auto()
    URL = enum.auto()
    YOUTUBE = enum.auto()


@dataclass(frozen=True)
class Address:
    kind: Kind
    shown: str
    target: str = field(repr=False)

    def resolve(self) -> str:
        """What to open now. A YouTube page's media address expires, so it is looked up each time."""
        return _youtube_media(self.target) if self.kind is Kind.YOUTUBE else self.target


def parse_sources(sources: StreamSources) -> list[Address]:
    if isinstance(sources, (list, tuple)):
        entries = list(sources)
    elif isinstance(sources, (str, os.PathLike)) and _is_list(sources):
        entries = list(read_list(sources))
    else:
        entries = [sources]
    if not entries:
        raise ValueError(f"no sources are listed in {sources}")
    return [_address(str(entry).strip()) for entry in entries]


def without_secrets(source: str) -> str:
    """Drops the user and password, and hides the values of parameters."""
    scheme = match.group() if (match := SCHEME.match(source)) else ""
    rest = source[len(scheme) :]
    # People type passwords with a bare "/" or "@", so cut at the last "@" if a login may precede it.
    login, at, place = rest.rpartition("@")
    if at and (":" in login or "/" not in login):
        rest = "***" if "=" in login and "?" in login else place
    rest = PARAMETER.sub(_hide_value, rest)
    return scheme + re.sub(r"([?&])[^&=]+(?=&|$)", r"\1***", rest)


def _hide_value(parameter: re.Match[str]) -> str:
    is_harmless = parameter[1].lower() in HARMLESS_KEYS and "=" not in parameter[2]
    return parameter[0] if is_harmless else f"{parameter[1]}=***"


def _is_list(path: PathLike) -> bool:
    return os.path.isfile(path) and suffix_of(path) not in VID_FORMATS + VID_FORMATS_WHEN_NAMED


def _address(entry: str) -> Address:
    if entry.isdecimal():
        return Address(Kind.DEVICE, entry, entry)
    if os.path.exists(entry):
        return Address(Kind.FILE if os.path.isfile(entry) else Kind.DEVICE, entry, os.path.abspath(entry))
    shown = without_secrets(entry)
    if not SCHEME.match(entry):
        raise FileNotFoundError(f"{shown} does not exist, and is not a URL or a camera number")
    return Address(Kind.YOUTUBE if urlsplit(shown).hostname in YOUTUBE_HOSTS else Kind.URL, shown, entry)


def _youtube_media(page: str) -> str:
    try:
        import yt_dlp
    except ImportError:
        raise ConnectionError("YouTube needs yt-dlp; install yolo_dali with its `youtube` extra") from None
    options = {"quiet": True, "noplaylist": True, "socket_timeout": 10, "format": "bv*[vcodec^=avc]/b"}
    try:
        with yt_dlp.YoutubeDL(options) as client:
            return str(client.extract_info(page, download=False)["url"])
    except yt_dlp.DownloadError as error:
        raise ConnectionError(str(error).replace(page, without_secrets(page))) from None
