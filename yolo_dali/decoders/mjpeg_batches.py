"""Runs frames of MJPEG through jpeg.cu: those of one video, or of all the cameras that have one ready."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from yolo_dali.decoders import jpeg_decoder, jpeg_files
from yolo_dali.device.card import Card
from yolo_dali.device.pinned import PinnedBlocks
from yolo_dali.runtime.errors import CardFailure, Damaged, NotExact

BATCH_BYTES = 64 * 2**20  # Of planes. Their coefficients take twice as much.
MAX_SHARED_BATCHES = 2  # One is staged while the other is on the card.

# The reasons that speak of still images alone.
REWORDED = {
    jpeg_files.NOT_JPEG: "a frame does not start as a JPEG does",
    jpeg_decoder.TOO_STRONG: "the MJPEG has coefficients so large that FFmpeg's variants may disagree",
}
DAMAGE = (jpeg_files.NOT_JPEG, *jpeg_files.DAMAGE, jpeg_decoder.DAMAGED)


def error_for(reason: str) -> NotExact:
    return (Damaged if reason in DAMAGE else NotExact)(REWORDED.get(reason, reason))


@dataclass(eq=False, slots=True)
class Run:
    """Frames whose planes, of `frame_bytes` each, are to lie back to back on the card from `address` on."""

    frames: Sequence[bytes]
    address: int
    frame_bytes: int
    error: NotExact | None = None


def decode(card: Card, runs: Sequence[Run]) -> None:
    """As one batch, with one wait. A run with a frame that is refused gets an `error`. Use `card.working()`."""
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
    """It sleeps until its run is decoded, or it is handed a `batch` to decode."""

    run: Run
    asleep: threading.Lock = field(default_factory=threading.Lock)
    batch: Sequence[_Waiter] = ()


class SharedBatches:
    """A batch costs a dozen launches however small it is, so a camera's thread also decodes the others' frames.

    No frame waits for company: only those that come while the card is busy are joined. Get it with `card.keep`.
    """

    def __init__(self, card: Card) -> None:
        self._card, self._lock, self._running = card, threading.Lock(), 0
        self._waiting: deque[_Waiter] = deque()

    def decode(self, run: Run) -> None:
        own = _Waiter(run)
        own.asleep.acquire()
        with self._lock:
            self._waiting.append(own)
            self._hand_out()
        own.asleep.acquire()
        batch, own.batch = own.batch, ()
        if not batch:
            return
        try:
            with self._card.working():
                decode(self._card, [waiter.run for waiter in batch])
        except BaseException as error:
            for waiter in batch[1:]:
                waiter.run.error = CardFailure.of(str(error) or type(error).__name__)
            raise
        finally:
            with self._lock:
                self._running -= 1
                self._hand_out()
            for waiter in batch[1:]:
                waiter.asleep.release()

    def _hand_out(self) -> None:
        while self._waiting and self._running < MAX_SHARED_BATCHES:
            batch, nbytes = [], 0
            while self._waiting and nbytes < BATCH_BYTES:
                batch.append(waiter := self._waiting.popleft())
                nbytes += len(waiter.run.frames) * waiter.run.frame_bytes
            self._running += 1
            batch[0].batch = batch
            batch[0].asleep.release()
