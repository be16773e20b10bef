"""YOLOv5's loaders on the GPU, with the same bytes as OpenCV."""

import cv2  # noqa: F401  Before PyAV: in the other order, cv2.imshow hangs.

from yolo_dali import fn
from yolo_dali.detect.detector import Detector, Found
from yolo_dali.detect.replay import Replay
from yolo_dali.device.card import release
from yolo_dali.loaders.base import FallbackError
from yolo_dali.loaders.batch import Batch
from yolo_dali.loaders.frame import Frame
from yolo_dali.loaders.images import LoadImages
from yolo_dali.loaders.screenshots import LoadScreenshots
from yolo_dali.loaders.streams import LoadStreams
from yolo_dali.render.letterbox import letterbox
from yolo_dali.runtime import printable
from yolo_dali.sources.finding import IMG_FORMATS, VID_FORMATS

__version__ = "0.2.0"

__all__ = [
    "IMG_FORMATS",
    "VID_FORMATS",
    "Batch",
    "Detector",
    "FallbackError",
    "Found",
    "Frame",
    "LoadImages",
    "LoadScreenshots",
    "LoadStreams",
    "Replay",
    "fn",
    "letterbox",
    "release",
]

printable.escape_logs()
