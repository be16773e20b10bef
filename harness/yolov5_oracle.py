"""Real YOLOv5, from a checkout or from its PyPI package, kept off the network."""

import importlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib

REPOSITORY = Path(__file__).parents[1]
CHILD_PATHS = [str(REPOSITORY), str(REPOSITORY / "harness/children")]
SCRIPTS = {"detect": "detect.py", "segment": "segment/predict.py", "classify": "classify/predict.py"}
LOADER_IMPORT = re.compile(r"from (yolov5\.)?utils\.dataloaders import")


def find_root(checkout=None):
    if checkout:
        return Path(checkout).resolve()
    spec = importlib.util.find_spec("yolov5")
    return Path(spec.origin).parent if spec and spec.origin else None


class Yolov5:
    def __init__(self, root, scratch):
        self.root, self.scratch = root, scratch
        self.prefix = "yolov5." if "from yolov5." in (root / "detect.py").read_text(encoding="utf-8") else ""
        self.import_root = root.parent if self.prefix else root
        # Left alone it downloads a font, installs packages and sends analytics.
        for folder in (scratch, scratch / "Ultralytics"):
            folder.mkdir(exist_ok=True)
            shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), folder / "Arial.ttf")
            (folder / "settings.json").write_text(json.dumps({"sync": False}))
        self.settings = {
            "YOLO_OFFLINE": "true",
            "YOLO_AUTOINSTALL": "false",
            "YOLOv5_AUTOINSTALL": "false",
            "HF_HUB_OFFLINE": "1",
            "ULTRALYTICS_SKIP_REQUIREMENTS_CHECKS": "1",
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
            "YOLO_CONFIG_DIR": str(scratch),
            "YOLOV5_CONFIG_DIR": str(scratch),
        }
        os.environ.update(self.settings)  # Now, or a test that patches these would unset them as it ends.

    def module(self, name):
        if str(self.import_root) not in sys.path:
            sys.path.append(str(self.import_root))
        return importlib.import_module(self.prefix + name)

    def command(self, *arguments):
        """The arguments and environment that run Python beside this YOLOv5."""
        paths = [*CHILD_PATHS, os.environ.get("PYTHONPATH"), None if self.prefix else str(self.root)]
        environment = {**os.environ, **self.settings, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        return {"args": [sys.executable, *map(str, arguments)], "env": environment, "cwd": self.scratch}

    def run(self, *arguments):
        result = subprocess.run(**self.command(*arguments), capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    def script(self, task):
        return self.root / SCRIPTS[task]

    def swapped_detect(self, path, preamble="", replacements=()):
        """Writes detect.py with our import in place of its own."""
        text, swaps = LOADER_IMPORT.subn(f"{preamble}from yolo_dali import", self.script("detect").read_text("utf-8"))
        assert swaps == 1
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        path.write_text(text, encoding="utf-8")
        return path

    def weights(self, task="detect", size="n", tuned_on=None):
        """A seeded random model, tuned to give a few dozen boxes. One grey level of noise moves most of them."""
        path = self.scratch / f"{task}-{size}.pt"
        if not path.exists():
            self._write_weights(path, task, size, tuned_on)
        return path

    def _write_weights(self, path, task, size, pictures):
        import numpy as np
        import torch

        from harness import corpus, reference

        yolo = self.module("models.yolo")
        torch.manual_seed(0)
        if task == "segment":
            model = yolo.SegmentationModel(str(self.root / f"models/segment/yolov5{size}-seg.yaml"))
        else:
            model = yolo.DetectionModel(str(self.root / f"models/yolov5{size}.yaml"))
        if task == "classify":
            model = yolo.ClassificationModel(model=model, nc=80)
        model.names = {index: f"class{index}" for index in range(80)}

        pictures = pictures or [reference.boxed(next(corpus.noisy((360, 640), seed=seed)), 320) for seed in range(4)]
        inputs = torch.from_numpy(np.stack(pictures)).float() / 255
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0  # Without real statistics, the input fades out within a few layers.
        with torch.no_grad():
            outputs = model.train()(inputs)
            if task != "classify":
                for head, raw in zip(model.model[-1].m, outputs[0] if task == "segment" else outputs, strict=True):
                    biases = head.bias.view(3, -1)
                    biases[:, 4] -= raw[..., 4].flatten().quantile(0.998) + 1.0
                    biases[:, 5:85] = 4.0
        torch.save({"model": model.eval()}, path)
