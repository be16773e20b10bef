"""The references in an HLS playlist. FFmpeg reads the rest."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator

from yolo_dali.live.web import joined

BARE = r"^[^#\n].*"
REFERENCE = re.compile(rf'{BARE}|(?<=URI=")[^"\n]+', re.MULTILINE)
BYTE_RANGE = re.compile(r'(?:^#EXT-X-BYTERANGE:|,BYTERANGE="|BYTERANGE=")(\d{1,20})(?:@(\d{1,20}))?"?')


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
