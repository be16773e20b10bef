"""Reads a video file with OpenCV: the reference itself, and so the fallback."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator

import cv2

from yolo_dali.decoders.events import Decoded, Event, Problem
from yolo_dali.decoders.mended import MendedCapture
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.render.pictures import Pictures, Pixels
from yolo_dali.video.file import VideoFile
from yolo_dali.video.sampling import Picker, Position

MAX_FAILED_GRABS = 64


def read_video(
    video: VideoFile, first_number: int, run_frames: int, is_wanted: Callable[[], bool]
) -> Generator[Event, None, None]:
    """Yields the sampled frames from `first_number` to the end of the file, while `is_wanted` holds.

    It decodes from the start, because OpenCV's seeking can land on another frame.
    """
    run: list[tuple[Pixels, Position]] = []

    def finished_run() -> Iterator[Decoded]:
        if run:
            images, positions = zip(*run, strict=True)
            run.clear()
            yield Decoded(video.index, Pictures.from_bgr(*images), positions)

    # With YOLOv5's number of threads: it decides how damage is hidden, and which frames a failed read loses.
    capture, clock, picker = MendedCapture(video.path), video.clock(), Picker(video.sampling.from_frame(first_number))
    spare = SpareFrames()
    frames = failures = 0
    try:
        for number in itertools.count():
            if not is_wanted():
                return
            if not capture.grab():
                # Like YOLOv5, pass over a failure on a frame that the stride skips anyway.
                failures += 1
                if number % video.sampling.stride == video.sampling.phase or failures > MAX_FAILED_GRABS:
                    break
                continue
            stamp_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
            seconds = clock.seconds_of(stamp_ms / 1000)
            if failures:
                yield from finished_run()
                yield Problem(video.index, f"damaged at frame {frames}")
            if picker.wants(number, seconds):
                if (image := spare.retrieve(capture)) is None:
                    break
                if run and run[0][0].shape != image.shape:
                    yield from finished_run()
                frames_read = int(capture.get(cv2.CAP_PROP_POS_FRAMES))
                run.append((image, Position(number, seconds, frames_read, stamp_ms, picker.passed)))
                if len(run) >= run_frames or number == first_number:  # The first does not wait for company.
                    yield from finished_run()
            if picker.is_over:
                yield from finished_run()
                return
            frames, failures = number + 1, 0
        more_follows = any(capture.grab() for _ in range(MAX_FAILED_GRABS))
    except cv2.error:
        more_follows = True
    finally:
        capture.release()
    yield from finished_run()
    yield from closing_events(video, frames, stopped_early=more_follows)


def closing_events(video: VideoFile, frames: int, stopped_early: bool = False) -> list[Event]:
    problem = video.closing_problems(frames, stopped_early)
    return [Problem(video.index, *problem)] if problem else []
