"""Operators for your own DALI graphs. Call them in a `@pipeline_def`."""

from yolo_dali.fn.letterboxing import letterbox

__all__ = ["letterbox"]
