"""Where a loader's results live, and whether its card may decode."""

from typing import NamedTuple

import torch

from yolo_dali.device.card import Card
from yolo_dali.render.draw import require_exact_resize
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.forks import Origin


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
