"""Reads a video file with OpenCV: the reference itself, and so the fallback."""

from __future__ import annotations

import functools
import itertools
import math

import cv2

from yolo_dali.events import Decoded, Decoder, Position, Problem, Routed
from yolo_dali.pipeline.ordered import Schedule, Task
from yolo_dali.render.pictures import Picture
from yolo_dali.video.capture import open_capture
from yolo_dali.video.file import VideoFile

FRAMES_AHEAD_PER_CORE, MAX_FRAMES_AHEAD = 2, 16  # Each that waits needs fresh memory, which costs page faults.
MAX_FAILED_GRABS = 64
MAX_THREADS = 16
CORES_PER_VIDEO = 4


def submit_to_opencv(video: VideoFile, reason: str, schedule: Schedule) -> None:
    cores = schedule.crew.cores.count
    work = functools.partial(read_with_opencv, video, reason, 0)
    schedule.submit(work, _bgr_bytes(video) * min(cores, MAX_THREADS), max(cores // CORES_PER_VIDEO, 2))


def read_with_opencv(video: VideoFile, reason: str, first_number: int, task: Task) -> None:
    """Emits the wanted frames from `first_number` to the end of the file.

    It decodes from the start, because OpenCV's seeking can land on another frame.
    """
    task.crew.cores.spread()
    task.emit(Routed(video.index, Decoder("opencv", reason, first_number)))
    wants = video.sampling.resumed_at(first_number).picker()
    cores = task.crew.cores.count
    frames_ahead = min(FRAMES_AHEAD_PER_CORE * cores, MAX_FRAMES_AHEAD)
    # With YOLOv5's number of threads: it decides how damage is hidden, and which frames a failed read loses.
    capture, clock = open_capture(video.path), video.clock()
    frames = failures = 0
    try:
        for number in itertools.count():
            if video.taken_over_at < first_number:
                return
            task.crew.check()
            if not capture.grab():
                # Like YOLOv5, pass over a failure on a frame that the stride skips anyway.
                failures += 1
                if number % video.sampling.stride == video.sampling.phase or failures > MAX_FAILED_GRABS:
                    break
                continue
            position = Position(int(capture.get(cv2.CAP_PROP_POS_FRAMES)), capture.get(cv2.CAP_PROP_POS_MSEC))
            seconds = clock.seconds_of((position.milliseconds or 0) / 1000)
            if failures:
                task.emit(Problem(video.index, video.why_opencv_failed(frames)))
            if wants(number, seconds):
                task.reserve(_bgr_bytes(video), frames_ahead)
                retrieved, image = capture.retrieve()
                if not retrieved:
                    break
                task.emit(Decoded(video.index, Picture.from_bgr(image), number, seconds, position))
            frames, failures = number + 1, 0
        more_follows = any(capture.grab() for _ in range(MAX_FAILED_GRABS))
    except cv2.error:
        more_follows = True
    finally:
        capture.release()
    task.emit(*video.ending(frames, stopped_early=more_follows))


def _bgr_bytes(video: VideoFile) -> int:
    return 3 * math.prod(video.stored_hw)
