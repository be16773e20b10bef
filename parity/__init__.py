"""Holds yolo_dali to YOLOv5's bytes. Run it with `python -m parity`."""

import cv2  # noqa: F401  Before PyAV: in the other order, cv2.imshow hangs.
