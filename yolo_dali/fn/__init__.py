"""Operators for your own DALI graphs. Call them in a `@pipeline_def`."""

from yolo_dali.fn.letterboxing import letterbox
from yolo_dali.fn.loading import Loaded, load_images

__all__ = ["Loaded", "letterbox", "load_images"]
