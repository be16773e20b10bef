"""Which of a container's streams is its video. A cover picture is a stream too, and OpenCV takes the first."""

from __future__ import annotations

import contextlib
import mmap
import re
from collections.abc import Iterator

import av

COVER_RATE = 90_000  # What OpenCV reports for a cover, which has only FFmpeg's default clock.
NOT_FOOTAGE = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
# The names under which MP4 and ASF keep a cover. Other containers keep theirs after the tracks.
COVER_NAMES = re.compile(rb"covr(?=....data)|" + "WM/Picture".encode("utf-16-le"), re.DOTALL)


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
