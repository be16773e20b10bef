"""Knows YOLOv5's own NMS from an edited one. Equal results on some batches would prove nothing about the next."""

import ast
import hashlib
import inspect
import sys
import tokenize
from collections.abc import Callable
from types import FunctionType
from typing import Any

# To add a version, check that it computes what nms.py does, step by step, and that tests/detect/test_nms.py passes
# with it (--yolov5 DIR). Then add what `digest(function)` returns for each of these functions that has changed.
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


def is_stock_nms(function: Callable[..., Any]) -> bool:
    return _is_stock(function, "non_max_suppression")


def digest(function: Callable[..., Any]) -> str | None:
    """Hashes a function's syntax, without comments, docstrings, messages or layout. It needs the source file."""
    definition = _definition(function)
    return _digest(definition) if definition else None


def _is_stock(function: Any, name: str) -> bool:
    definition = _definition(function)
    if definition is None or _digest(definition) not in DIGESTS[name]:
        return False
    used, scope = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}, function.__globals__
    return (
        (function.__defaults__ or ()) == tuple(map(ast.literal_eval, definition.args.defaults))
        and all(library in scope and scope[library] is sys.modules.get(library) for library in used & LIBRARIES)
        and all(_is_stock(scope.get(callee), callee) for callee in used & DIGESTS.keys())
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
