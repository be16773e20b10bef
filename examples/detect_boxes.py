"""detect.py's boxes in your own program: python detect_boxes.py yolov5n.pt SOURCE"""

import sys

from yolo_dali import Detector

weights, source = sys.argv[1:]
for found in Detector(weights)(source):
    print(found.path, found.frame_number, found.boxes.tolist())
