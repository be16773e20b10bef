"""Moves pictures to the card, and together on it."""

from collections.abc import Sequence

import torch

from yolo_dali.device.card import Card
from yolo_dali.device.pinned import PinnedBlocks
from yolo_dali.render.pictures import Pictures, PixelFormat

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
    return _laid_out(planes, [(run.format, len(run)) for run in runs])


def gather(card: Card, groups: Sequence[Sequence[Pictures]]) -> list[Pictures]:
    """Joins each group of runs on the GPU into one complete run. A group must have one format."""
    if all(len(group) == 1 for group in groups):
        return [run for (run,) in groups]
    rows = [run.planes if len(run) == 1 else run.planes.view(1, -1) for group in groups for run in group]
    with card.working():
        planes = torch.cat(rows, dim=1)  # One call, since each gives up the interpreter lock.
        if planes.is_cuda:
            torch.cuda.current_stream(planes.device).synchronize()
    return _laid_out(planes, [(group[0].format, sum(map(len, group))) for group in groups])


def _laid_out(planes: torch.Tensor, counts: Sequence[tuple[PixelFormat, int]]) -> list[Pictures]:
    runs, start = [], 0
    for pixels, count in counts:
        runs.append(Pictures(pixels, planes.as_strided((count, pixels.nbytes), (pixels.nbytes, 1), start)))
        start += count * pixels.nbytes
    return runs
