"""What a stream source names, and how to show it without its secrets."""

import enum
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from yolo_dali.sources.content import boxed_photo_format, why_photo_is_unreadable
from yolo_dali.sources.finding import VIDEO_SUFFIXES, PathLike, is_collection, kind_of, read_list, suffix_of
from yolo_dali.sources.memory import is_content
from yolo_dali.sources.redaction import SCHEME, without_secrets

YOUTUBE_HOSTS = ("youtube.com", "www.youtube.com", "m.youtube.com", "youtu.be")
BOXED_PHOTO_SUFFIXES = ("avif", "heic", "heif", "hif")
NAMED_LINE = re.compile(rf"(\w[\w -]{{0,99}}?):?\s+({SCHEME.pattern}.+)")  # A mistyped file, with its dot, is no name.
MAX_LIST_BYTES = 2**22  # This is room for tens of thousands of cameras.

StreamSources = PathLike | int | Iterable[PathLike | int] | Mapping[str, PathLike | int]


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
    name: str = ""  # It is empty unless the user has named the camera.

    def resolve(self) -> str:
        """Returns what to open now. A YouTube page's media address expires, so it is looked up each time."""
        return _youtube_media(self.target) if self.kind is Kind.YOUTUBE else self.target


def parse_sources(sources: StreamSources) -> list[Address]:
    if isinstance(sources, Mapping):
        return [named(parse_source(source), name) for name, source in sources.items()]
    if isinstance(sources, (str, os.PathLike)) and _is_list(sources):
        if os.path.getsize(sources) > MAX_LIST_BYTES:
            raise ValueError(f"{sources} is not a video, and is too large for a list of sources")
        if not (addresses := [address for line in read_list(sources) for address in _listed(line.strip())]):
            raise ValueError(f"no sources are listed in {sources}")
        return addresses
    entries = list(sources) if is_collection(sources) else [sources]
    if any(map(is_content, entries)):
        raise TypeError("sources must be URLs, paths or camera numbers; LoadImages reads bytes, files and arrays")
    return [_address(str(entry).strip()) for entry in entries]


def parse_source(source: PathLike | int) -> Address:
    if isinstance(source, bool) or not isinstance(source, (str, os.PathLike, numbers.Integral)):
        # The message shows only the type, as the value may hold passwords.
        raise TypeError(f"source must be one URL, path or camera number, got a {type(source).__name__}")
    if isinstance(source, (str, os.PathLike)) and _is_list(source):
        raise ValueError(f"{source} is not a video; if it lists sources, add them one by one")
    return _address(str(source).strip())


def named(address: Address, name: str) -> Address:
    if not isinstance(name, str):
        raise TypeError(f"a camera's name must be a str, got a {type(name).__name__}")
    if not name.strip() or not name.isprintable():
        raise ValueError(f"a camera's name must be some printable text, got {without_secrets(name)!r}")
    if SCHEME.match(name):  # Names are shown, and addresses hold passwords.
        raise ValueError(f"the name {without_secrets(name)} is a URL; cameras are given as {{name: source}}")
    return replace(address, name=name, shown=f"{name} ({address.shown})")


def is_hls(target: str) -> bool:
    return suffix_of(target.partition("?")[0]) == "m3u8"


def _listed(line: str) -> list[Address]:
    """Splits a line at spaces as YOLOv5 does, unless they are part of a path or a password, or follow a name."""
    words = line.split()
    if all(SCHEME.match(word) or word.isdecimal() or os.path.exists(word) for word in words):
        return list(map(_address, [line] if os.path.exists(line) else words))
    return [named(_address(match[2]), match[1]) if (match := NAMED_LINE.fullmatch(line)) else _address(line)]


def _is_list(path: PathLike) -> bool:
    """Raises for a photo, which is neither a list nor a video."""
    if not os.path.isfile(path := os.fspath(path)) or suffix_of(path) in (*VIDEO_SUFFIXES, "sdp"):
        return False
    with open(path, "rb") as file:
        is_text = b"\0" not in file.read(4096)  # FFmpeg would follow a list that looks like a playlist.
    if (kind := None if is_text else kind_of(path)) == "image":
        raise _photo_error(path, why_photo_is_unreadable(path))
    return kind != "video"


def _photo_error(shown: str, problem: str = "") -> ValueError:
    return ValueError(f"{shown} is not a video: {problem or 'it is a photo; give the file to LoadImages'}")


def _address(entry: str) -> Address:
    if entry.isdecimal():
        return Address(Kind.DEVICE, entry, entry)
    if os.path.isfile(entry) and os.access(entry, os.R_OK) and boxed_photo_format(entry):
        raise _photo_error(entry, why_photo_is_unreadable(entry))  # FFmpeg would play its first tile.
    if os.path.exists(entry):
        kind = Kind.URL if suffix_of(entry) == "sdp" else Kind.FILE  # An SDP file describes a live stream.
        return Address(kind if os.path.isfile(entry) else Kind.DEVICE, entry, os.path.abspath(entry))
    shown = without_secrets(entry)
    if not SCHEME.match(entry):
        raise FileNotFoundError(f"{shown or repr(shown)} does not exist, and is not a URL or a camera number")
    if suffix_of(entry.partition("?")[0]) in BOXED_PHOTO_SUFFIXES:
        raise _photo_error(shown)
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
