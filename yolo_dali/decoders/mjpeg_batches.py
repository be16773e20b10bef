"""Runs frames of MJPEG through jpeg.cu: those of one video, or of all the cameras that have one ready."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from yolo_dali.decoders import jpeg_decoder, jpeg_files
from yolo_dali.device.card import Card
from yolo_dali.device.pinned import PinnedBlocks
from yolo_dali.runtime.errors import CardFailure, Damaged, NotExact

BATCH_BYTES = 64 * 2**20  # Of planes. Their coefficients take twice as much.
SHARED_BATCH_BYTES = 2 * BATCH_BYTES
PATIENCE_SECONDS, MAX_PATIENCE_SECONDS = 0.002, 0.012  # For each other camera in the last batch, and in all.

# These reasons speak of still images, so a video gets other words.
REWORDED = {
    jpeg_files.NOT_JPEG: "a frame does not start as a JPEG does",
    jpeg_decoder.TOO_STRONG: "the MJPEG has coefficients so large that FFmpeg's variants may disagree",
}
DAMAGE = (jpeg_files.NOT_JPEG, *jpeg_files.DAMAGE, jpeg_decoder.DAMAGED)


def error_for(reason: str) -> NotExact:
    return (Damaged if reason in DAMAGE else NotExact)(REWORDED.get(reason, reason))


@dataclass(eq=False, slots=True)
class CodedFrames:
    """Frames whose planes, of `frame_bytes` each, are to lie back to back on the GPU from `address` on."""

    frames: Sequence[bytes]
    address: int
    frame_bytes: int
    error: NotExact | None = None


def decode(card: Card, runs: Sequence[CodedFrames]) -> None:
    """Decodes the runs as one batch, inside `card.working()`. A run with a refused frame gets an `error`."""
    base, owners = runs[0].address, [run for run in runs for _ in run.frames]
    frames = [frame for run in runs for frame in run.frames]
    offsets = [run.address - base + index * run.frame_bytes for run in runs for index in range(len(run.frames))]
    buffer, totals, refusals = jpeg_files.read_frames(frames, offsets, card.keep(PinnedBlocks).array)
    verdicts = iter(jpeg_decoder.run_kernels(card, buffer, totals, base) if totals.plans else ())
    for run, refusal in zip(owners, refusals, strict=True):
        if reason := jpeg_files.REFUSALS[refusal] or jpeg_decoder.VERDICTS[next(verdicts)]:
            run.error = run.error or error_for(reason)


@dataclass(eq=False, slots=True)
class _Waiter:
    """A camera's thread, which sleeps until its run is decoded or it is the first in line."""

    run: CodedFrames
    asleep: threading.Lock = field(default_factory=threading.Lock)
    is_served: bool = False


class SharedBatches:
    """A batch costs a dozen launches however small it is, so the first camera in line decodes the others' frames too.

    The more cameras came last time, the longer the first waits. A lone camera never waits. Get it with `card.keep`.
    """

    def __init__(self, card: Card) -> None:
        self._card, self._lock, self._next_at = card, threading.Lock(), 0.0
        self._line: deque[_Waiter] = deque()

    def decode(self, run: CodedFrames) -> None:
        own = _Waiter(run)
        with self._lock:
            if self._line:
                own.asleep.acquire()
            self._line.append(own)
        own.asleep.acquire()
        if own.is_served:
            return
        batch = self._gathered()
        try:
            with self._card.working():
                decode(self._card, [waiter.run for waiter in batch])
        except BaseException as error:
            for waiter in batch[1:]:
                waiter.run.error = CardFailure.of(str(error) or type(error).__name__)
            raise
        finally:
            with self._lock:
                for _ in batch:
                    self._line.popleft().is_served = True
                woken = [*itertools.islice(self._line, 1), *batch[1:]]
            for waiter in woken:
                waiter.asleep.release()

    def _gathered(self) -> list[_Waiter]:
        if (early_seconds := self._next_at - time.monotonic()) > 0:
            time.sleep(early_seconds)
        with self._lock:
            sizes = itertools.accumulate(len(waiter.run.frames) * waiter.run.frame_bytes for waiter in self._line)
            batch = list(itertools.islice(self._line, 1 + sum(nbytes < SHARED_BATCH_BYTES for nbytes in sizes)))
            company = len(batch) - 1 if len(batch) == len(self._line) else 0
        self._next_at = time.monotonic() + min(company * PATIENCE_SECONDS, MAX_PATIENCE_SECONDS)
        return batch
