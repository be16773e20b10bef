"""Measures yolo_dali against its peers. Run it from a clone with `python -m benchmarks`."""

import cv2  # noqa: F401  Before PyAV: in the other order, cv2.imshow hangs.
