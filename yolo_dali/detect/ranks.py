"""This process's place among those that torchrun has started."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.rendezvous import rendezvous


class Rank:
    def __init__(self) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.index = int(os.environ.get("RANK", 0)) if self.count > 1 else 0

    def own_card(self, device: torch.device) -> torch.device:
        if self.count > 1 and device.type == "cuda":
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            torch.cuda.set_device(device)
        return device

    def agreed(self, subject: str, choose: Callable[[], Path]) -> Path:
        """What the first rank chooses."""
        if self.count == 1:
            return choose()
        key = f"yolo_dali/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{subject}"
        if self.index == 0:
            self._store.set(key, os.fsencode(choose()))
        return Path(os.fsdecode(self._store.get(key)))

    @functools.cached_property
    def _store(self) -> Any:
        """Kept to the end, since the first rank may be its server."""
        return next(rendezvous("env://"))[0]
