"""Where a loader's pictures live, and how those from the host get to the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from yolo_dali.device.card import Card, PinnedBlocks
from yolo_dali.render.draw import require_exact_resize
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.forks import Origin

STAGING_BYTES = 8 * 2**20  # Pinning is slow, and every decoding thread needs a block.


class Placement(NamedTuple):
    device: torch.device
    card: Card | None
    why_no_card: str
    origin: Origin

    def decoding_card(self) -> Card:
        """Raises `NotExact` if there is none."""
        if self.card is None:
            raise NotExact(self.why_no_card)
        require_exact_resize(self.card)
        return self.card


def upload(card: Card, runs: Sequence[Pictures]) -> list[Pictures]:
    """Returns the runs on the GPU, once they are there. It raises `NotExact` if the kernel could not resize them."""
    require_exact_resize(card)
    on_host = [run for run in runs if run.on_host]
    nbytes, sent, filled = sum(run.nbytes for run in on_host), 0, 0
    with card.working():
        planes, stream = card.empty(nbytes), card.thread_stream()
        staging = card.keep(PinnedBlocks).array(min(nbytes, STAGING_BYTES))
        for rest in (array.reshape(-1) for run in on_host for array in run.arrays):
            while count := min(rest.size, staging.size - filled):
                staging[filled : filled + count] = rest[:count]
                rest, filled = rest[count:], filled + count
                if filled == min(staging.size, nbytes - sent):
                    stream.copy(planes.data_ptr() + sent, staging.ctypes.data, filled)
                    stream.wait()
                    sent, filled = sent + filled, 0
    parts = iter(planes.split([run.nbytes for run in on_host]))
    return [Pictures(run.format, next(parts).view(len(run), -1)) if run.on_host else run for run in runs]
