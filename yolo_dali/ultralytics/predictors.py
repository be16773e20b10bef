"""Ultralytics' predictors, with our parts mixed in."""

import functools
from collections.abc import Callable

from ultralytics.models.yolo import detect, obb, pose, segment

from yolo_dali.ultralytics.inference import BatchedDetection, ModelAhead
from yolo_dali.ultralytics.loading import OurLoader
from yolo_dali.ultralytics.parts import Part
from yolo_dali.ultralytics.saving import SavingAside
from yolo_dali.ultralytics.tracking import Tracking

SERVED = (detect.DetectionPredictor, segment.SegmentationPredictor, pose.PosePredictor, obb.OBBPredictor)


@functools.cache  # Given another class, a model would drop its predictor, and its trackers with it.
def with_our_parts(
    theirs: type, video_codec: str | None, on_error: str, is_proved: Callable[[Part, str | None], bool]
) -> type:
    """Makes the predictor's class. Each mixin's `setup_source` runs after those of the mixins that follow it."""
    task = BatchedDetection if theirs is detect.DetectionPredictor else theirs
    names = {"__module__": __name__, "video_codec": video_codec, "on_error": on_error, "is_proved": is_proved}
    return type(theirs.__name__, (Tracking, ModelAhead, OurLoader, SavingAside, task), names)
