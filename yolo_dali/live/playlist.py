"""The references in an HLS playlist. FFmpeg reads the rest."""

from __future__ import annotations

import re
from collections.abc import Callable
from urllib.parse import urljoin

BARE = r"^[^#\s].*?(?=\s*$)"
REFERENCE = re.compile(rf'{BARE}|(?<=URI=")[^"]+', re.MULTILINE)


class Playlist:
    def __init__(self, data: bytes, url: str) -> None:
        self._url, self._text = url, data.decode("utf-8-sig", "replace")
        self.is_finished = "#EXT-X-ENDLIST" in self._text
        self.keys = set(self._references(r'^#EXT-X-KEY:.*?URI="([^"]+)'))
        self.headers = set(self._references(r'^#EXT-X-MAP:.*?URI="([^"]+)'))
        sequence = re.search(r"^#EXT-X-MEDIA-SEQUENCE:(\d{1,20})", self._text, re.MULTILINE)
        self.first_number = int(sequence[1]) if sequence else 0
        segments = self._references(BARE) if "#EXTINF" in self._text else []
        self.numbers = {url: number for number, url in enumerate(segments, self.first_number)}

    def rewritten(self, rename: Callable[[str], str] = str) -> bytes:
        """With whole URLs, since FFmpeg does not see where we were redirected."""
        return REFERENCE.sub(lambda found: rename(self._whole(found[0])), self._text).encode()

    def _references(self, pattern: str) -> list[str]:
        return [self._whole(found) for found in re.findall(pattern, self._text, re.MULTILINE)]

    def _whole(self, reference: str) -> str:
        try:
            return urljoin(self._url, reference)
        except ValueError:  # It fails when it is fetched.
            return reference
