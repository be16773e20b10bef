"""The pinned host memory through which JPEG files go to the card, and results come from it."""

import threading
import weakref
from collections import defaultdict, deque

import numpy as np

from yolo_dali.device.card import Card
from yolo_dali.runtime.errors import CardFailure

MAX_PINNED_BYTES = 2**30
RECENT_REQUESTS = 64


class PinnedBlocks:
    """Host memory that one card fills at no cost to the CPU. Pinning is slow, so blocks are kept for reuse.

    Get it with `card.keep`.
    """

    def __init__(self, card: Card) -> None:
        self.total_bytes = 0
        self._card = card
        self._idle: dict[int, list[np.ndarray]] = defaultdict(list)
        self._dropped: deque[np.ndarray] = deque()
        self._recent_sizes: deque[int] = deque(maxlen=RECENT_REQUESTS)
        self._lock = threading.Lock()

    def array(self, nbytes: int) -> np.ndarray:
        """Returns a flat array whose block is reused once all its views are gone. At the limit, it is not pinned."""
        block_bytes = 1 << (nbytes - 1).bit_length()
        with self._lock:
            self._reclaim()
            self._recent_sizes.append(block_bytes)
            idle = self._idle[block_bytes]
            if not idle:
                if not self._make_room(block_bytes):
                    return np.empty(nbytes, np.uint8)
                try:
                    idle.append(self._card.pinned_array(block_bytes))
                except CardFailure:
                    return np.empty(nbytes, np.uint8)
                self.total_bytes += block_bytes
            block = idle.pop()
        array = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(array, self._dropped.append, block).atexit = False
        return array

    def release(self) -> None:
        with self._lock:
            self._reclaim()
            self.total_bytes -= sum(size * len(idle) for size, idle in self._idle.items())
            self._idle.clear()

    def _reclaim(self) -> None:
        while self._dropped:
            block = self._dropped.popleft()
            self._idle[block.size].append(block)

    def _make_room(self, nbytes: int) -> bool:
        """Frees blocks of sizes that are no longer asked for. Freeing others would only have them pinned again."""
        for block_bytes, idle in self._idle.items():
            while idle and self.total_bytes + nbytes > MAX_PINNED_BYTES and block_bytes not in self._recent_sizes:
                idle.pop()
                self.total_bytes -= block_bytes
        return self.total_bytes + nbytes <= MAX_PINNED_BYTES
