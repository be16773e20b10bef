"""This process's place among those that torchrun has started."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from yolo_dali.runtime import arguments

POLL_SECONDS = 0.1


class Rank:
    def __init__(self) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.index = int(os.environ.get("RANK", 0)) if self.count > 1 else 0

    def own_device(self, asked: str) -> torch.device:
        """Of several GPUs, as in "0,1", a rank takes the one of its number. By default that is among all."""
        device = arguments.device(asked)
        if self.count > 1 and device.type == "cuda":
            cards = (
                asked.split(",") if asked.strip("cuda: ") else [f"cuda:{n}" for n in range(torch.cuda.device_count())]
            )
            device = arguments.device(cards[int(os.environ.get("LOCAL_RANK", 0)) % len(cards)])
        if device.index:
            torch.cuda.set_device(device)
        return device

    def tell(self, subject: str, path: Path) -> None:
        """For the first rank. The others wait in `hear`."""
        if self.count > 1:
            self._store.set(self._key(subject), os.fsencode(path))

    def hear(self, subject: str) -> Path:
        return Path(os.fsdecode(self._store.get(self._key(subject))))

    def meet(self, gives_up: Callable[[], bool]) -> bool:
        """Waits for all ranks to come here. The first waits until the others have left, as it may be their server."""
        for subject, must_wait in (("here", True), ("left", self.index == 0)):
            count = self._store.add(self._key(subject), 1) if self.count > 1 and not gives_up() else self.count
            while must_wait and count < self.count and not gives_up():
                time.sleep(POLL_SECONDS)
                count = self._store.add(self._key(subject), 0)
        return not gives_up()

    @staticmethod
    def _key(subject: str) -> str:
        return f"yolo_dali/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{subject}"

    @functools.cached_property
    def _store(self) -> Any:
        """Kept to the end, since the first rank may be its server."""
        from torch.distributed.rendezvous import rendezvous

        return next(rendezvous("env://"))[0]
