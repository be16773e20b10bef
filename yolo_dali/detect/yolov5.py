"""Finds the user's own YOLOv5. Its detect.py shows which of its parts load the weights and draw."""

from __future__ import annotations

import importlib.util
import inspect
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

PARTS = (
    "Annotator", "DetectMultiBackend", "check_file", "check_img_size", "check_imshow", "colors", "increment_path",
    "non_max_suppression", "run", "save_one_box", "select_device",
)  # fmt: skip


def load(folder: Path | None) -> SimpleNamespace:
    root = _find(folder).resolve()
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    try:
        names = runpy.run_path(str(root / "detect.py"))
    except ImportError as error:
        raise ValueError(f"the YOLOv5 in {root} cannot be imported: {error}; install its requirements") from None
    if missing := [part for part in PARTS if part not in names]:
        raise ValueError(f"{root / 'detect.py'} lacks {', '.join(missing)}; YOLOv5 6.2 or later has them")
    return SimpleNamespace(**{part: names[part] for part in PARTS})


def default(yolov5: SimpleNamespace, name: str) -> Any:
    """For the paths, which a checkout has beside itself and the package in the current folder."""
    return inspect.signature(yolov5.run).parameters[name].default


def _find(folder: Path | None) -> Path:
    def holds_yolov5(root: Path) -> bool:
        return (root / "detect.py").is_file() and (root / "models/common.py").is_file()

    if folder and not holds_yolov5(folder):
        raise ValueError(f"--yolov5: {folder} is not a YOLOv5 checkout: it lacks detect.py or models/common.py")
    package = importlib.util.find_spec("yolov5")
    for root in (folder, Path(), *map(Path, (package and package.submodule_search_locations) or ())):
        if root and holds_yolov5(root):
            return root
    raise ValueError("YOLOv5 was not found: run this in its folder, give --yolov5 DIR, or `pip install yolov5`")
