import pytest

from tests.detect.spots import Spots
from yolo_dali import Detector
from yolo_dali.cli import detect as command


@pytest.fixture
def spotting(runs):
    """`runs` whose command finds bright spots, and spends no time on loading a model."""
    runs.detector = Detector(Spots(), 64, yolov5=runs.yolov5.root)
    runs.patch.setattr(command, "Detector", lambda *given, **named: runs.detector)
    runs.patch.setattr(command, "_has_windows", lambda *given, **named: False)
    return runs
