"""The one place where a decoder's refusal is caught, so that another can do its work."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from yolo_dali.decoders.events import Decoder, Event, Problem, Routed
from yolo_dali.runtime.errors import Damaged, NotExact
from yolo_dali.video.file import VideoFile

T = TypeVar("T")


@dataclass(slots=True)
class Refused(Event):
    """A decoder gives no more of this video. Another goes on from the first frame that the caller has not had."""

    video: VideoFile
    refusal: NotExact
    is_takeover: bool = False  # Whether that decoder had itself taken over.


def attempt(work: Callable[..., T], *arguments: Any) -> T | NotExact:
    try:
        return work(*arguments)
    except NotExact as refusal:
        return type(refusal)(str(refusal))  # Without the frames that it came through, and their buffers.


def until_refused(
    video: VideoFile, events: Iterable[T], is_takeover: bool = False
) -> Generator[T | Refused, None, None]:
    iterator = iter(events)
    while (outcome := attempt(next, iterator, None)) is not None:
        if isinstance(outcome, NotExact):
            yield Refused(video.index, video, outcome, is_takeover)
            return
        yield outcome
        del outcome


def announcement(file: int, refusal: NotExact, first_number: int = 0, is_takeover: bool = False) -> list[Event]:
    """What the caller is told before OpenCV's frames."""
    routed = Routed(file, Decoder("opencv", str(refusal), first_number))
    if is_takeover and isinstance(refusal, Damaged):
        return [Problem(file, f"damaged at or after frame {first_number}: {refusal}"), routed]
    return [routed]
