"""YOLOv5's loaders on the GPU, with the same bytes as OpenCV.

`LoadImages`, `LoadStreams` and `LoadScreenshots` take the place of YOLOv5's own, and also give `Batch`es on the GPU.
`work_ahead()` and `VideoWriter` speed up the rest of a script's loop, and `yolo_dali.ultralytics.predictor` that of
Ultralytics. `Detector` goes from any source to boxes. `fn` has operators for your own DALI graphs.
"""

import cv2  # noqa: F401  Before PyAV: in the other order, cv2.imshow hangs.
import lazy_loader

__version__ = "0.3.0"

# Each name of __init__.pyi is imported at its first use, so that the command line can answer without torch and DALI.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
