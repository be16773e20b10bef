"""A release of Ultralytics that we have not seen is probed, and only the parts that differ fall back."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from harness.yolov5_oracle import Yolov5

PROGRAM = """if True:
    import json, sys
    sys.path.insert(0, sys.argv[1])
    import torch, ultralytics
    from harness import corpus, ultralytics_oracle as oracle
    from yolo_dali.ahead import lookahead
    from yolo_dali.ultralytics import parts, predictor, probe

    lookahead.DEVICE_TYPES = ("cuda", "cpu")
    assert ultralytics.__version__ == "8.5.3"
    clip, model = corpus.video("clip.mp4", count=9), oracle.tuned("yolo11n", list(corpus.noisy(corpus.SIZE_HW, 4)), 96)
    settings = {"imgsz": 96, "verbose": False, "vid_stride": 2}
    expected = model.track(clip, **settings)
    results = model.track(clip, predictor=predictor(model), **settings)
    assert len(results) == len(expected) and all(map(oracle.same_predictions, results, expected))
    trackers = {parts.Part.TRACKING: model.predictor.args.tracker}
    print("differ:", json.dumps([part.name for part in parts.Part if not probe.is_proved(part, trackers.get(part))]))
"""
NEWER = ("__init__.py", '"8.4.190"', '"8.5.3"')
OTHER_NMS = ("utils/nms.py", "i = i[:max_det]", "i = i[1 : max_det + 1]")
FLOW = "self.apply_sparseoptflow(raw_frame)"
OTHER_MOTION = ("trackers/utils/gmc.py", FLOW, f"{FLOW} + (detections is not None)")
OTHER_STRIDE = ("data/loaders.py", "in range(self.vid_stride):", "in range(self.vid_stride if self.frame else 1):")


@pytest.mark.parametrize(
    ("edits", "differing", "said"),
    [
        ([], [], []),
        ([OTHER_NMS, OTHER_MOTION], ["NMS", "TRACKING"], ["own code is used for NMS", "pictures to the tracker"]),
        ([OTHER_STRIDE], ["FILES"], ["reads files by other rules"]),
    ],
    ids=["only newer", "NMS and motion", "stride"],
)
def test_a_newer_release(yolov5, tmp_path, edits, differing, said):
    copy = shutil.copytree(Path(importlib.util.find_spec("ultralytics").origin).parent, tmp_path / "site/ultralytics")
    for name, old, new in [NEWER, *edits]:
        text = (copy / name).read_text("utf-8")
        assert old in text
        (copy / name).write_text(text.replace(old, new), "utf-8")
    output = Yolov5(yolov5.root, tmp_path).run("-c", PROGRAM, copy.parent)
    assert json.loads(output.partition("differ:")[2].splitlines()[0]) == differing, output
    assert [output.count(words) for words in said] == [1] * len(said) == [1] * output.count("Ultralytics' own")
