"""The parts of Ultralytics' predictor that ours replaces. Each is used only if it gives the same results."""

import contextlib
import enum
from collections.abc import Callable
from typing import Any, ClassVar

from ultralytics.engine.predictor import BasePredictor

from yolo_dali.ahead.lookahead import Lookahead, pays_on


class Part(enum.Enum):
    """Each value completes "Ultralytics' own code is used for"."""

    FILES = "reading files"
    CAMERAS = "reading cameras"
    MODEL = "calling the model"
    NMS = "NMS"
    TRACKING = "handing pictures to the tracker"
    SAVING = "drawing and writing videos"


class Parts(BasePredictor):
    """The base of the parts' mixins. The model keeps its predictor for later calls, so each source is judged afresh.

    `_closing` ends what belongs to one source. Ultralytics closes it along with the dataset, also after a `break`.
    """

    video_codec: ClassVar[str | None] = None
    on_error: ClassVar[str] = "raise"
    is_proved: ClassVar[Callable[[Part, str | None], bool]]  # Takes the part, and the tracker that it is used with.
    on_trial: frozenset[Part] | None = None  # Set by the probe, which runs just these parts.
    dataset: Any
    _closing: contextlib.ExitStack
    _lookahead: Lookahead | None = None
    _outputs: Any = None  # The lookahead's last outputs.
    _keeps_boxes_on_host = False  # They go back to the GPU once the tracker has had them.

    def _may_replace(self, part: Part) -> bool:
        if self.on_trial is not None:
            return part in self.on_trial
        return type(self).is_proved(part, str(self.args.tracker) if part is Part.TRACKING else None)

    def _may_work_ahead(self, part: Part) -> bool:
        return (self.on_trial is not None or pays_on(self.model.device)) and self._may_replace(part)

    def _is_stock(self, *methods: str) -> bool:
        """Tells whether these methods are ours and Ultralytics' alone, with no code of the user's in or around them."""
        found = (vars(owner)[name] for owner in (self, *type(self).__mro__) for name in methods if name in vars(owner))
        return all(map(is_stock, found))

    def _has_users_callback(self, event: str) -> bool:
        return not all(is_stock(getattr(callback, "func", callback)) for callback in self.callbacks.get(event, ()))


def is_stock(function: Any) -> bool:
    """Tells whether a function was written in Ultralytics or here. Its `__module__` may be a wrapped function's."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("ultralytics.", "yolo_dali.ultralytics."))
