"""Reads a video file with OpenCV: the reference itself, and so the fallback."""

import functools
import math
from collections.abc import Callable, Generator, Iterator

import cv2

from yolo_dali.decoders.events import Decoded, Event, NearEnd, Problem
from yolo_dali.decoders.mended import MendedCapture, PacketCounts
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.render.pictures import Pictures, Pixels
from yolo_dali.video.file import VideoFile
from yolo_dali.video.numbering import Clock
from yolo_dali.video.sampling import Picker, Position

UNSURE_FRAMES = 4  # At the end of a growing file, the last packet may be half, and B-frames may be yet to come.


def read_video(
    video: VideoFile, first_number: int, run_frames: int, is_wanted: Callable[[], bool]
) -> Generator[Event, None, None]:
    """Yields the sampled frames from `first_number` to the end of the file, while `is_wanted` holds.

    It decodes from the start, because OpenCV's seeking can land on another frame. A lost frame keeps its number.
    """
    run: list[tuple[Pixels, Position]] = []
    near_end, unsure = ([NearEnd(video.index, video)], UNSURE_FRAMES) if video.is_recent else ([], 0)

    def finished_run(before: float = math.inf) -> Iterator[Event]:
        """Hands out the run's frames whose numbers lie below `before`."""
        if count := sum(position.number < before for _, position in run):
            images, positions = zip(*run[:count], strict=True)
            del run[:count]
            yield Decoded(video.index, Pictures.from_bgr(*images), positions)

    def last_runs() -> list[Event]:
        return [*finished_run(number - unsure), *near_end, *finished_run()]

    frames_at_opening = functools.cache(lambda: PacketCounts(video.path, video.size).frames)
    # The capture has YOLOv5's number of threads, which decides how damage is hidden and which frames are lost to it.
    capture, clock, picker = MendedCapture(video.path), Clock(video), Picker(video.sampling.from_frame(first_number))
    spare, number, stopped_early = SpareFrames(), 0, False
    try:
        while not picker.is_over:
            if not is_wanted():
                return
            if video.has_grown() and number >= frames_at_opening():  # It may have met the end, and taken half a packet.
                break
            if not capture.grab():
                if not (failures := capture.grab_past_damage()):
                    break
                yield from (*last_runs(), Problem(video.index, f"damaged at frame {number}"))
                number += failures
            stamp_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
            if picker.wants(number, seconds := clock.seconds_of(stamp_ms / 1000)):
                if (image := spare.retrieve(capture)) is None:
                    stopped_early = True
                    break
                if run and run[0][0].shape != image.shape:
                    yield from finished_run()
                frames_read = int(capture.get(cv2.CAP_PROP_POS_FRAMES))
                run.append((image, Position(number, seconds, frames_read, stamp_ms, picker.passed)))
            number += 1
            if len(run) >= run_frames + unsure or (run and run[0][1].number == first_number):  # The first comes alone.
                yield from finished_run(number - unsure)
    except cv2.error:
        stopped_early = True
    finally:
        capture.release()
    if picker.is_over:
        yield from finished_run()
    else:
        yield from (*last_runs(), *near_end, *closing_events(video, number, stopped_early))


def closing_events(video: VideoFile, frames: int, stopped_early: bool = False) -> list[Event]:
    cause = video.flaw(frames, stopped_early)
    return [Problem(video.index, cause, "some" if frames else "all")] if cause else []
