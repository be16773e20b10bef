"""The boxes that a model's own NMS keeps of each image, for a whole batch with few waits for the GPU."""

import ast
import hashlib
import inspect
import sys
import tokenize
from collections.abc import Callable, Sequence
from ctypes import c_double, c_int, c_int64, c_void_p
from types import FunctionType
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from yolo_dali.runtime import arguments, core
from yolo_dali.runtime.logs import fallback_log

MAX_CANDIDATES = 30_000
CLASS_SPACING = 7680  # YOLOv5 moves the classes this far apart, and the rounding of that decides close overlaps.


_suppress = core.function("suppress", None, *[c_void_p] * 3, c_int, c_double, c_int64, c_void_p, waits=True)
# To add a version, check that it computes what `Suppression` does, step by step, and that tests/detect/test_nms.py
# passes with it (--yolov5 DIR). Then add what `digest(function)` returns for each of these functions that has changed.
DIGESTS = {
    "non_max_suppression": {
        "4594ed1711030917",  # The package 7.0.14, and YOLOv5 from 2023 on.
    },
    "xywh2xyxy": {
        "5dd33cbbcd23d94a",  # The package 7.0.14, and YOLOv5 from 2023 on.
        "2afeebe1f24a1d74",  # Ultralytics 8.4.110 and 8.4.150. YOLOv5 imports theirs since July 2026.
        "6754654ffd8271d7",  # Ultralytics 8.4.190.
    },
    "empty_like": {
        "141b29c0cca90425",  # Ultralytics 8.4.110 to 8.4.190.
    },
}
LIBRARIES = {"torch", "torchvision"}
UNHEEDED_FIELDS = {"annotation", "returns", "type_comment", "kind", "ctx", "msg"}


class Thresholds(NamedTuple):
    """A setting that is None is left open."""

    min_score: Any = None
    max_overlap: Any = None
    classes: Any = None
    is_agnostic: Any = None
    max_boxes: Any = None

    @classmethod
    def checked(cls, conf_thres: Any, iou_thres: Any, classes: Any, agnostic_nms: Any, max_det: Any) -> Self:
        return cls(
            None if conf_thres is None else arguments.fraction("conf_thres", conf_thres),
            None if iou_thres is None else arguments.fraction("iou_thres", iou_thres),
            None if classes is None else [arguments.whole("classes", kind, 0) for kind in np.ravel(classes)],
            None if agnostic_nms is None else bool(agnostic_nms),
            None if max_det is None else arguments.whole("max_det", max_det, 0),
        )

    @classmethod
    def if_plain(cls, conf_thres: Any, iou_thres: Any, classes: Any, agnostic: Any, max_det: Any) -> Self | None:
        """Reads the arguments of a call to the model's own NMS. The result is hashable, or None if any is unusual."""
        kinds = classes if isinstance(classes, list | tuple) else [] if classes is None else [classes]
        are_fractions = all(type(each) in (int, float) and 0 <= each <= 1 for each in (conf_thres, iou_thres))
        if not (are_fractions and all(type(each) is int and each >= 0 for each in (max_det, *kinds))):
            return None
        return cls(conf_thres, iou_thres, None if classes is None else tuple(kinds), bool(agnostic), max_det)

    def completed_by(self, defaults: Self) -> Self:
        return type(self)(*(default if own is None else own for own, default in zip(self, defaults, strict=True)))


OF_DETECT_PY = Thresholds(0.25, 0.45, None, False, 1000)


class Suppression:
    """People edit their YOLOv5's NMS, so ours stands in only for a known one. `theirs` settles every close call."""

    def __init__(self, theirs: Callable[..., list[torch.Tensor]], warns: bool = True) -> None:
        self._theirs, self.is_batched = theirs, is_stock_nms(theirs)
        if warns and not self.is_batched:
            fallback_log.warning("NMS runs frame by frame, because this YOLOv5's is not one that we know")

    def __call__(self, predictions: torch.Tensor, limits: Thresholds) -> list[np.ndarray]:
        """Returns each image's rows of x1, y1, x2, y2, score and class, the best first."""
        if not self.is_batched:
            return [self._by_theirs(one, limits) for one in predictions]
        rows, images = self._candidates(predictions, limits)
        counts = np.bincount(images, minlength=len(predictions))
        starts, order = np.cumsum(counts) - counts, self._best_first(rows[:, 4], images, predictions.device)
        shifts = rows[:, 5:] * np.float32(0 if limits.is_agnostic else CLASS_SPACING)
        corners, kept, kept_counts = rows[:, :4] + shifts, np.empty_like(order), counts.copy()
        arrays = (corners.ctypes.data, order.ctypes.data, kept_counts.ctypes.data)
        _suppress(*arrays, len(counts), limits.max_overlap, limits.max_boxes, kept.ctypes.data)
        kept_counts[counts > MAX_CANDIDATES] = -1
        return [
            self._by_theirs(predictions[image], limits) if count < 0 else rows[kept[start : start + count]]
            for image, (start, count) in enumerate(zip(starts.tolist(), kept_counts.tolist(), strict=True))
        ]

    def on_device(self, predictions: torch.Tensor, limits: Thresholds) -> Sequence[torch.Tensor]:
        """Returns the same rows on the predictions' device, after a single copy for all images."""
        kept = self(predictions, limits)
        return torch.from_numpy(np.concatenate(kept)).to(predictions.device).split(list(map(len, kept)))

    def _by_theirs(self, predictions: torch.Tensor, limits: Thresholds) -> np.ndarray:
        return self._theirs(predictions[None].clone(), *limits[:4], max_det=limits.max_boxes)[0].float().cpu().numpy()

    def _candidates(self, predictions: torch.Tensor, limits: Thresholds) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows that pass, in the anchors' order, and the image of each."""
        images, boxes, class_scores = self._scored(predictions, limits.min_score)
        scores, classes = class_scores.max(dim=1)
        centres, reaches = boxes[:, :2], boxes[:, 2:4] / 2
        columns = [centres - reaches, centres + reaches, scores, classes.float(), images, scores > limits.min_score]
        table = torch.column_stack(columns).cpu().numpy()
        table = table[(table[:, 7] > 0) & (limits.classes is None or np.isin(table[:, 5], limits.classes))]
        return table[:, :6], table[:, 6].astype(np.int64)

    def _scored(self, predictions: torch.Tensor, min_score: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the image, the centre and size, and the classes' scores of each anchor that may pass."""
        images, anchors = torch.nonzero(predictions[..., 4] > min_score, as_tuple=True)
        found = predictions[images, anchors]
        return images, found[:, :4], found[:, 5:] * found[:, 4:5]

    def _best_first(self, scores: np.ndarray, images: np.ndarray, device: torch.device) -> np.ndarray:
        """Sorts each image's rows by score. It asks torch to order ties, since that order depends on the device."""
        order = np.lexsort((-scores, images))
        tied = np.unique(images[1:][(np.diff(scores[order]) == 0) & (np.diff(images) == 0)])
        if len(tied):
            spans = [range(*np.searchsorted(images, [image, image + 1])) for image in tied]
            on_device = torch.from_numpy(scores.copy()).to(device)
            orders = torch.cat([on_device[span.start : span.stop].argsort(descending=True) for span in spans])
            starts = np.repeat([span.start for span in spans], list(map(len, spans)))
            order[np.isin(images, tied)] = orders.cpu().numpy() + starts
        return order


def across_crops(crops: Sequence[np.ndarray], limits: Thresholds) -> np.ndarray:
    """Runs one more NMS, over the boxes of one frame's crops. Of boxes that tie, the earlier crop's comes first."""
    from torchvision.ops import nms  # It comes with the model's library.

    rows = np.concatenate(crops)
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    corners = torch.from_numpy(rows[:, :4] + rows[:, 5:].astype(np.float64) * (0 if limits.is_agnostic else 2**21))
    kept = nms(corners, -torch.arange(len(rows), dtype=torch.float64), limits.max_overlap)
    return rows[kept[: limits.max_boxes].numpy()]


def digest(function: Callable[..., Any]) -> str | None:
    """Hashes a function's syntax, without comments, docstrings, messages or layout. It needs the source file."""
    definition = _definition(function)
    return _digest(definition) if definition else None


def is_stock_nms(function: Any, name: str = "non_max_suppression") -> bool:
    """Knows YOLOv5's own NMS from an edited one. Equal results on some batches would prove nothing about the next."""
    definition = _definition(function)
    if definition is None or _digest(definition) not in DIGESTS[name]:
        return False
    used, scope = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}, function.__globals__
    return (
        (function.__defaults__ or ()) == tuple(map(ast.literal_eval, definition.args.defaults))
        and all(library in scope and scope[library] is sys.modules.get(library) for library in used & LIBRARIES)
        and all(is_stock_nms(scope.get(callee), callee) for callee in used & DIGESTS.keys())
    )


def _definition(function: Any) -> ast.FunctionDef | None:
    """Parses the running code. `inspect.getsource` would look behind wrappers, and trust a file that has changed."""
    if type(function) is not FunctionType:
        return None
    running = function.__code__
    try:
        with tokenize.open(running.co_filename) as file:
            lines = file.readlines()
        if running not in compile("".join(lines), running.co_filename, "exec", dont_inherit=True).co_consts:
            return None
        # The whole file's tree would cost start-up a full garbage collection.
        definition = ast.parse("".join(inspect.getblock(lines[running.co_firstlineno - 1 :]))).body[0]
    except (OSError, SyntaxError, ValueError):
        return None
    return definition if isinstance(definition, ast.FunctionDef) else None


def _digest(definition: ast.FunctionDef) -> str:
    return hashlib.sha256(_normalised(definition).encode()).hexdigest()[:16]


def _normalised(node: Any) -> str:
    """Spells a syntax tree in the same way on every version of Python, which `ast.dump` does not."""
    match node:
        case list():
            return ",".join(filter(None, map(_normalised, node)))
        case ast.Expr(value=ast.Constant() | ast.Call(func=ast.Attribute(value=ast.Name(id="LOGGER")))):
            return ""
        case ast.Constant():
            return ascii(node.value)
        case ast.AST():
            fields = sorted((name, value) for name, value in ast.iter_fields(node) if name not in UNHEEDED_FIELDS)
            texts = (f"{name}=[{_normalised(value)}]" for name, value in fields if value not in (None, []))
            return f"{type(node).__name__}({','.join(texts)})"
    return ascii(node)
