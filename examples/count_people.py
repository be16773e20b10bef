"""Counts the people who cross the middle of each source: python count_people.py yolov5n.pt SOURCE

SOURCE is a video, a folder, a camera's URL or a .streams list. First: pip install supervision trackers
"""

import contextlib
import sys

import supervision as sv
from trackers import ByteTrackTracker

from yolo_dali import Detector

PERSON = 0
# These match the detector's. With its own, the tracker would start no track below a score of 0.7.
THRESHOLDS = {"track_activation_threshold": 0.25, "high_conf_det_threshold": 0.25}


def count(detector, source):
    """Returns a line for each file or camera, with its `in_count` and `out_count`. Ctrl-C ends the counting."""
    trackers, lines = {}, {}
    # With `buffer`, a camera gives every frame, so that nobody is lost between two of them.
    with detector(source, buffer=True) as results, contextlib.suppress(KeyboardInterrupt):
        for found in results:
            if found.path not in lines:
                height, width = found.size_hw
                trackers[found.path] = ByteTrackTracker(frame_rate=found.fps or 30, **THRESHOLDS)
                ends = sv.Point(width // 2, 0), sv.Point(width // 2, height)
                lines[found.path] = sv.LineZone(*ends, triggering_anchors=[sv.Position.BOTTOM_CENTER])
            boxes = sv.Detections(found.xyxy, confidence=found.confidence, class_id=found.class_id)
            tracked = trackers[found.path].update(boxes[boxes.class_id == PERSON])
            lines[found.path].trigger(tracked[tracked.tracker_id >= 0])  # A track that is not yet confirmed has -1.
    return lines


if __name__ == "__main__":
    for name, line in count(Detector(sys.argv[1]), sys.argv[2]).items():
        print(f"{name}: {line.in_count} in, {line.out_count} out")
