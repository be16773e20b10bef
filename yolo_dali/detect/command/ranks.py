"""This process's place among those that torchrun has started."""

import functools
import os
import time
from pathlib import Path
from typing import Any

import torch

from yolo_dali.detect.stopping import Stop
from yolo_dali.runtime import arguments

POLL_SECONDS = 0.1


class Rank:
    def __init__(self) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.index = int(os.environ.get("RANK", 0)) if self.count > 1 else 0

    def own_device(self, asked: str) -> torch.device | str:
        """Picks this rank's GPU by its local number, from a list such as "0,1", or else from all GPUs."""
        device = arguments.device(asked)
        if self.count > 1 and device.type == "cuda":
            all_gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
            gpus = asked.split(",") if asked.strip("cuda: ") else all_gpus
            device = arguments.device(gpus[int(os.environ.get("LOCAL_RANK", 0)) % len(gpus)])
        if device.index:
            torch.cuda.set_device(device)
        return device if device.type == "cuda" else asked  # `Detector` warns if the CPU was not asked for.

    def tell(self, subject: str, path: Path) -> None:
        """Passes a path from the first rank to the others, which wait for it in `hear`."""
        if self.count > 1:
            self._store.set(self._key(subject), os.fsencode(path))

    def hear(self, subject: str) -> Path:
        return Path(os.fsdecode(self._store.get(self._key(subject))))

    def meet(self, stop: Stop) -> bool:
        """Waits until all ranks have come here, and returns False if a signal comes first."""
        # The first rank may be the store's server, so it also waits until the others have left.
        for subject, must_wait in (("here", True), ("left", self.index == 0)):
            count = self._store.add(self._key(subject), 1) if self.count > 1 and not stop.signal else self.count
            while must_wait and count < self.count and not stop.signal:
                time.sleep(POLL_SECONDS)
                count = self._store.add(self._key(subject), 0)
        return not stop.signal

    @staticmethod
    def _key(subject: str) -> str:
        return f"yolo_dali/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{subject}"

    @functools.cached_property
    def _store(self) -> Any:
        """The store is kept to the end, since the first rank may be its server."""
        from torch.distributed.rendezvous import rendezvous

        return next(rendezvous("env://"))[0]
