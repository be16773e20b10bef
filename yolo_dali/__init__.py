"""YOLOv5's loaders on the GPU, with the same bytes as OpenCV.

`LoadImages`, `LoadStreams` and `LoadScreenshots` take the place of YOLOv5's own, and also give `Batch`es on the GPU.
`work_ahead()` and `VideoWriter` speed up the rest of a script's loop, and `yolo_dali.ultralytics.predictor` that of
Ultralytics. `Detector` goes from any source to boxes. `fn` has operators for your own DALI graphs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import cv2  # noqa: F401  Before PyAV: in the other order, cv2.imshow hangs.

__version__ = "0.3.0"

# Each is imported at its first use, so that the command line can answer without torch and DALI.
_HOMES = {
    "IMG_FORMATS": "sources.finding",
    "VID_FORMATS": "sources.finding",
    "Batch": "loaders.batch",
    "Detector": "detect.detector",
    "FallbackError": "loaders.base",
    "Found": "detect.found",
    "Frame": "loaders.frame",
    "LoadImages": "loaders.images",
    "LoadScreenshots": "loaders.screenshots",
    "LoadStreams": "loaders.streams",
    "Replay": "inference.replay",
    "VideoWriter": "encode.writers",
    "fn": "fn",
    "letterbox": "render.letterbox",
    "release": "device.card",
    "work_ahead": "ahead.scripts",
}

if TYPE_CHECKING:
    from yolo_dali import fn as fn
    from yolo_dali.ahead.scripts import work_ahead as work_ahead
    from yolo_dali.detect.detector import Detector as Detector
    from yolo_dali.detect.found import Found as Found
    from yolo_dali.device.card import release as release
    from yolo_dali.encode.writers import VideoWriter as VideoWriter
    from yolo_dali.inference.replay import Replay as Replay
    from yolo_dali.loaders.base import FallbackError as FallbackError
    from yolo_dali.loaders.batch import Batch as Batch
    from yolo_dali.loaders.frame import Frame as Frame
    from yolo_dali.loaders.images import LoadImages as LoadImages
    from yolo_dali.loaders.screenshots import LoadScreenshots as LoadScreenshots
    from yolo_dali.loaders.streams import LoadStreams as LoadStreams
    from yolo_dali.render.letterbox import letterbox as letterbox
    from yolo_dali.sources.finding import IMG_FORMATS as IMG_FORMATS
    from yolo_dali.sources.finding import VID_FORMATS as VID_FORMATS
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{_HOMES[name]}")
        return globals().setdefault(name, home if name == "fn" else getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
