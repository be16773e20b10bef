"""Moves pictures to the card."""

from collections.abc import Sequence

from yolo_dali.device.card import Card
from yolo_dali.device.pinned import PinnedBlocks
from yolo_dali.render.pictures import Pictures

STAGING_BYTES = 8 * 2**20  # Pinning is slow, and every decoding thread needs a block.


def upload(card: Card, runs: Sequence[Pictures]) -> list[Pictures]:
    """Copies runs from the host to the GPU, and waits for that copy but for no other thread's work."""
    nbytes, sent, filled = sum(run.nbytes for run in runs), 0, 0
    with card.working():
        planes, stream = card.empty(nbytes), card.thread_stream()
        staging = card.keep(PinnedBlocks).array(min(nbytes, STAGING_BYTES))
        for rest in (array.reshape(-1) for run in runs for array in run.arrays):
            while count := min(rest.size, staging.size - filled):
                staging[filled : filled + count] = rest[:count]
                rest, filled = rest[count:], filled + count
                if filled == min(staging.size, nbytes - sent):
                    stream.copy(planes.data_ptr() + sent, staging.ctypes.data, filled)
                    stream.wait()
                    sent, filled = sent + filled, 0
    parts = planes.split([run.nbytes for run in runs])
    return [Pictures(run.format, part.view(len(run), -1)) for run, part in zip(runs, parts, strict=True)]
