"""Finds the user's own YOLOv5. Its detect.py shows which of its parts load the weights and draw."""

import importlib.util
import inspect
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

PARTS = (
    "Annotator", "DetectMultiBackend", "check_imshow", "colors", "increment_path", "non_max_suppression", "run",
    "save_one_box",
)  # fmt: skip


def load(folder: Path | None) -> SimpleNamespace:
    """Runs detect.py's imports anew each time, as its default paths are relative to the current folder."""
    root = find(folder).resolve()
    is_package = b"from yolov5.models" in (root / "detect.py").read_bytes()
    if not is_package:
        _refuse_namesakes(root)
    others = [entry for entry in sys.path if entry != str(root)]
    sys.path[:] = [str(root), *others]
    try:
        names = runpy.run_path(str(root / "detect.py"))
        importlib.import_module("models")  # Weights name their classes by this module, also for the package.
    except ImportError as error:
        raise ValueError(f"the YOLOv5 in {root} cannot be imported: {error}; install its requirements") from None
    finally:
        if is_package:  # At the front of the path, the package's folder would hide the user's `utils` or `train`.
            sys.path.append(sys.path.pop(sys.path.index(str(root))))
    if missing := [part for part in PARTS if part not in names]:
        raise ValueError(f"{root / 'detect.py'} lacks {', '.join(missing)}; YOLOv5 6.2 or later has them")
    # A checkout has its default paths beside itself, and the package in the current folder.
    defaults = {name: parameter.default for name, parameter in inspect.signature(names["run"]).parameters.items()}
    return SimpleNamespace(default=defaults.get, **{part: names[part] for part in PARTS})


def home_of(model: object) -> Path | None:
    """Finds the YOLOv5 that defines a model's class. It asks the methods, as torch.hub's modules may be unloaded."""
    methods = (method for kind in type(model).__mro__ for method in vars(kind).values() if inspect.isfunction(method))
    return next(filter(_holds_yolov5, (Path(method.__code__.co_filename).parent.parent for method in methods)), None)


def find(folder: Path | None) -> Path:
    if folder and not _holds_yolov5(folder):
        raise ValueError(f"--yolov5: {folder} is not a YOLOv5 checkout: it lacks detect.py or models/common.py")
    package_folders = getattr(importlib.util.find_spec("yolov5"), "submodule_search_locations", None) or ()
    for root in (folder, Path(), *map(Path, package_folders), _imported_from("models")):
        if root and _holds_yolov5(root):
            return root
    raise ValueError("YOLOv5 was not found: run this in its folder, give --yolov5 DIR, or `pip install yolov5`")


def _holds_yolov5(root: Path) -> bool:
    return (root / "detect.py").is_file() and (root / "models/common.py").is_file()


def _imported_from(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return Path(file).parents[Path(file).stem == "__init__"].resolve() if file else None


def _refuse_namesakes(root: Path) -> None:
    """Raises if another `models` or `utils` has been imported, which Python would hand to this checkout."""
    for name in ("models", "utils"):
        if (other := _imported_from(name)) and (other / name).resolve() != (root / name).resolve():
            raise ValueError(f"the YOLOv5 in {root} cannot be imported: this process has the `{name}` of {other}")
