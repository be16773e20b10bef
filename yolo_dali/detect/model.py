"""`Model`: any detector that YOLOv5 can load, checked against the job and called in one way."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from yolo_dali.detect import yolov5 as installed
from yolo_dali.inference.nms import OF_DETECT_PY, Suppression, Thresholds
from yolo_dali.loaders.batch import Batch
from yolo_dali.runtime import arguments
from yolo_dali.runtime.logs import log
from yolo_dali.sources.redaction import without_secrets

MIN_STRIDE = 32
TRUST_NEEDED = "a .pt file can run code, so torch refuses it; if you trust it, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
SEGMENTATION = "is a segmentation model: use `yolo-dali run segment/predict.py`"
CLASSIFICATION = "is a classification model: use `yolo-dali run classify/predict.py`"
ULTRALYTICS = "is an export of an Ultralytics model: give its .pt file, or use `yolo_dali.ultralytics.predictor`"

ULTRALYTICS_FILE = re.compile(r"(yolov5[nsmlx]6?u|yolo(v8|v9|v10|11|12|26)[a-z](-\w+)?)\.pt")
ULTRALYTICS_MODULES = ("ultralytics.nn.tasks", "ultralytics.engine")
PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
END_TO_END_SHAPE = (300, 6)  # YOLOv10 and YOLO26 give their finished boxes in this shape.


class ModelError(ValueError):
    """The model does not load, does not suit the job, or fails. The message is one line."""


class Network(torch.nn.Module):
    """Drops the outputs that only training uses, which would double a CUDA graph's memory."""

    def __init__(self, backend: torch.nn.Module) -> None:
        super().__init__()
        self.backend = backend

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return _predictions(self.backend(image))


class Model:
    """With `auto`, the model takes any multiple of `stride` up to `size_hw`. `network` is what `Replay` can wrap."""

    suppression: Suppression

    def __init__(self, backend: Any, label: str, library: SimpleNamespace, img_size: Sequence[int], augment: bool):
        """`library` has the functions that draw, and that name folders, as the model's own script does."""
        self.library, self._backend, self._label, self.thresholds = library, backend, label, OF_DETECT_PY
        self.given_size = list(img_size)
        self.auto = bool(getattr(backend, "pt", True))
        self.network: torch.nn.Module | None = Network(backend) if self.auto and not augment else None
        self._options = {"augment": True} if augment else {}
        self._batch = self._images_per_pass = 1
        with self.blamed():
            names = backend.names
            self.names: dict[int, str] = dict(names if isinstance(names, dict) else enumerate(names))
            self.stride = int(torch.as_tensor(backend.stride).max())
            if self.auto:
                self.stride = max(self.stride, MIN_STRIDE)
                weight = next(backend.parameters())  # `to()` and `half()` leave the backend's attributes behind.
                self.device, self.dtype = weight.device, weight.dtype
            else:
                self.device = arguments.device(backend.device)
                self.dtype = torch.float16 if backend.fp16 else torch.float32
            height, width = (-(-side // self.stride) * self.stride for side in img_size)
            self.size_hw = height, width
            if not self.auto:
                self._fit_export()
                self._try_export()
        if self.size_hw != tuple(img_size):
            cause = f"has a stride of {self.stride}" if self.size_hw == (height, width) else "has a fixed size"
            log.warning("%s %s, so the image size is %dx%d, not %dx%d", label, cause, *self.size_hw, *img_size)

    def loader_settings(self) -> dict[str, Any]:
        return {"img_size": self.size_hw, "stride": self.stride, "auto": self.auto, "device": self.device}

    @torch.no_grad()
    def predict(self, images: torch.Tensor) -> torch.Tensor:
        """Turns (N, 3, H, W) into (N, anchors, 5 + classes). Images run alone if possible, to keep their bits."""
        with self.blamed():
            return torch.cat([self._padded_pass(part) for part in images.split(self._images_per_pass)])

    def on_originals(self, batch: Batch, boxes: torch.Tensor, images: np.ndarray) -> np.ndarray:
        """Maps boxes to whole pixels of the originals. `images` has each box's row in the batch."""
        placed = batch.to_source(boxes, images).cpu().numpy()
        placed[:, :4] = placed[:, :4].round()
        return placed

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        return blamed(f"{self._label} failed")

    def _padded_pass(self, images: torch.Tensor) -> torch.Tensor:
        count = len(images)
        if count < self._batch:
            images = torch.cat([images, images.new_zeros(self._batch - count, *images.shape[1:])])
        # TensorRT reads the input by its address, and returns the same buffer each time.
        outputs = self._backend(images.contiguous(), **self._options)
        return _predictions(outputs)[:count].to(self.device, copy=True)

    def _fit_export(self) -> None:
        shape, metadata = _described(self._backend)
        if "task" in metadata:
            raise ModelError(f"{self._label} {ULTRALYTICS}")
        if len(shape) == 4:
            batch, _, height, width = (side if isinstance(side, int) and side > 0 else 0 for side in shape)
            self._batch, self.size_hw = batch or 1, (height or self.size_hw[0], width or self.size_hw[1])
            # OpenCV rounds an image by its place in the batch, so each gets the first.
            self._images_per_pass = 1 if self._backend.dnn else self._batch

    @torch.no_grad()
    def _try_export(self) -> None:
        backend = self._backend
        blank = torch.zeros(self._batch, 3, *self.size_hw, dtype=self.dtype, device=self.device)
        if backend.jit and self.device.type != "cpu":
            backend(blank)  # TorchScript changes its kernels after two passes, which is why detect.py makes two.
        outputs = backend(blank)
        if backend.dnn and not backend.jit and len(names := backend.net.getUnconnectedOutLayersNames()) == 2:
            outputs = backend.net.forward(names)  # YOLOv5 asks OpenCV for one output only.
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        shapes = [output.shape for output in outputs if hasattr(output, "shape")]
        if objection := objection_to_outputs(shapes, self.size_hw):
            raise ModelError(f"{self._label} {objection}")
        if (classes := shapes[0][2] - 5) > len(self.names):
            raise ModelError(
                f"{self._label} has {classes} classes but {len(self.names)} names: give its dataset's YAML with --data"
            )


def load_model(
    weights: Any,
    *,
    device: torch.device | None,
    img_size: Sequence[int],
    half: bool,
    dnn: bool,
    data: str | Path | None,
    augment: bool,
    yolov5: Path | None,
) -> Model:
    """Loads what detect.py's --weights takes, or adopts a loaded model with its device and precision."""
    if isinstance(weights, torch.nn.Module):
        return _adopted(weights, device, img_size, half, augment, yolov5)
    parts = installed.load(yolov5)
    names = _names_of(parts.default("weights") if weights is None else weights)
    label = hidden(", ".join(names))
    if any(map(is_ultralytics, names)):
        raise ModelError(f"{label}: only YOLOv5's weights can run as an ensemble; give one file")
    data = parts.default("data") if data is None else data
    given = names if len(names) > 1 else names[0]  # The package takes a Hugging Face name only by itself.
    with blamed(f"YOLOv5 cannot load {label}"):
        backend = parts.DetectMultiBackend(given, device or torch.device("cpu"), dnn=dnn, data=data, fp16=half)
    if backend.pt and (objection := objection_to_modules(backend)):
        raise ModelError(f"{label} {objection}")
    model = Model(backend, label, parts, img_size, augment)
    model.suppression = Suppression(parts.non_max_suppression)
    return model


def _adopted(
    loaded: Any, device: torch.device | None, img_size: Sequence[int], half: bool, augment: bool, folder: Path | None
) -> Model:
    label = f"the {type(loaded).__name__}"
    if objection := objection_to_modules(loaded):
        raise ModelError(f"{label} {objection}")
    is_from_hub = any(kind.__name__ == "AutoShape" for kind in type(loaded).__mro__)
    backend = loaded.model if is_from_hub else loaded
    if not (hasattr(backend, "names") and hasattr(backend, "stride")):
        raise ModelError(f"{label} is not a YOLOv5 detector: it lacks `names` or `stride`")
    # DetectMultiBackend never clears its own flag, and pays it no heed.
    if getattr(backend, "pt", True) and (backend.model if hasattr(backend, "pt") else backend).training:
        raise ModelError(f"{label} is in training mode: call its `eval()` first")
    model = Model(backend, label, installed.load(folder or installed.home_of(backend)), img_size, augment)
    if device is not None and device != model.device:
        raise ModelError(f"{label} is on {model.device}, not {device}: move it there, or leave `device` out")
    if half and model.dtype != torch.float16:
        raise ModelError(f"{label} is not in half precision: call its `half()`, or leave `half` out")
    if model.dtype not in (torch.float16, torch.float32):
        raise ModelError(f"{label} must be in float16 or float32, got {model.dtype}")
    theirs = model.library.non_max_suppression
    if is_from_hub:
        model.thresholds = Thresholds.checked(loaded.conf, loaded.iou, loaded.classes, loaded.agnostic, loaded.max_det)
        theirs = functools.partial(theirs, multi_label=True) if loaded.multi_label else theirs
    model.suppression = Suppression(theirs)
    return model


def _names_of(weights: Any) -> list[str]:
    names = weights if isinstance(weights, list | tuple) else [weights]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise ModelError(f"weights must be a path, a list of paths or a YOLOv5 model, got {type(weights).__name__}")
    # YOLOv5's package asks a server about any relative name, even that of a file.
    return [os.path.abspath(name) if os.path.exists(name) else os.fspath(name) for name in names]


def _described(backend: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    """Returns an export's input shape (N, 3, H, W) and its metadata. A free side is anything but a positive int."""
    if backend.jit:
        config = json.loads(backend.extra_files["config.txt"] or "{}")
        return (1, *config.get("shape", ())[1:]), config  # A trace fixes the grids, but not the batch.
    if backend.dnn:
        return _described_onnx(backend.w)
    if backend.onnx:
        return backend.session.get_inputs()[0].shape, backend.session.get_modelmeta().custom_metadata_map
    if backend.engine:  # YOLOv5 exports a dynamic engine with only its batch free.
        batch, *others = backend.bindings["images"].shape
        return (0 if backend.dynamic else batch, *others), {}
    if backend.xml:
        sides = (getattr(backend, "ov_model", None) or backend.network).get_parameters()[0].get_partial_shape()
        return [side.is_static and side.get_length() for side in sides], {}
    if hasattr(backend, "input_details"):  # TFLite
        return backend.input_details[0]["shape"][[0, 3, 1, 2]].tolist(), {}
    return (), {}


def _described_onnx(path: str) -> tuple[Sequence[Any], dict[str, Any]]:
    try:
        import onnx
    except ImportError:  # --dnn works without it, at the size that the user gives.
        return (), {}
    model = onnx.load(path, load_external_data=False)
    sides = model.graph.input[0].type.tensor_type.shape.dim
    return [side.dim_value for side in sides], {entry.key: entry.value for entry in model.metadata_props}


def _predictions(outputs: Any) -> torch.Tensor:
    return outputs[0] if isinstance(outputs, list | tuple) else outputs


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:  # Each backend raises its own kinds of exception.
        cause = TRUST_NEEDED if str(error).startswith("Weights only load failed") else hidden(str(error))
        raise ModelError(f"{what}: {cause or type(error).__name__}") from error


def hidden(text: str) -> str:
    """Puts the text on one line, without the secrets of any address in it."""
    return " ".join(without_secrets(word) if ":/" in word else word for word in text.split())


def is_ultralytics(weights: object) -> bool:
    """Recognises a loaded model, a file, or a name that Ultralytics would download."""
    if isinstance(weights, torch.nn.Module):
        return any(kind.__module__.startswith(ULTRALYTICS_MODULES) for kind in type(weights).__mro__)
    if not isinstance(weights, str | os.PathLike):
        return False
    with contextlib.suppress(OSError), open(weights, "rb") as file:
        return b"ultralytics.nn.tasks" in file.read(4096)  # The model's class is among the first things stored.
    return bool(ULTRALYTICS_FILE.fullmatch(os.fspath(weights)))


def objection_to_modules(model: torch.nn.Module) -> str | None:
    """Knows heads by name, since each YOLOv5 has classes of its own. A fork's unknown head is let through."""
    modules = list(model.modules())
    names = {kind.__name__ for module in modules for kind in type(module).__mro__}
    if "Segment" in names:
        return SEGMENTATION
    # classify/train.py also saves torchvision's models.
    return CLASSIFICATION if "Classify" in names or isinstance(modules[-1], torch.nn.Linear) else None


def objection_to_outputs(shapes: Sequence[Sequence[int]], size_hw: tuple[int, int]) -> str | None:
    if any(len(shape) == 3 and _is_anchor_free(shape[1], shape[2], size_hw) for shape in shapes):
        return ULTRALYTICS
    if len(shapes) == 2 and any(len(shape) == 4 for shape in shapes):  # The output with four axes holds the masks.
        return SEGMENTATION
    if len(shapes[0]) == 2:
        return CLASSIFICATION
    if len(shapes[0]) != 3 or shapes[0][2] < 6:
        return f"gives an output of shape {tuple(shapes[0])}; a YOLOv5 detector's is (N, anchors, 5 + classes)"
    return None


def _is_anchor_free(rows: int, columns: int, size_hw: tuple[int, int]) -> bool:
    """Ultralytics has a column for each cell of the grids, where YOLOv5 has a few rows."""
    height, width = size_hw
    cells = {sum((height // stride) * (width // stride) for stride in pyramid) for pyramid in PYRAMIDS} - {0}
    return all(rows % count for count in cells) and (columns in cells or (rows, columns) == END_TO_END_SHAPE)
