"""`yolo-dali run`: swaps our loaders into a program as it starts."""

import argparse
import ast
import functools
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import cv2

from yolo_dali import LoadImages, LoadScreenshots, LoadStreams, work_ahead
from yolo_dali.encode.writers import writer_of
from yolo_dali.runtime.logs import log

LOADERS = {loader.__name__: loader for loader in (LoadImages, LoadScreenshots, LoadStreams)}
YOLOV5_MODULE = ".utils.dataloaders"
PASS_ITEMS_ON = ("enumerate", "iter", "next", "tqdm", "tqdm.tqdm")


def execute(options: argparse.Namespace) -> Callable[[], int]:
    script = options.script.absolute()
    try:
        tree = ast.parse(script.read_bytes(), str(script))
    except SyntaxError as error:
        raise ValueError(f"{options.script} is not a Python script: {error.msg}") from None
    imports = _loader_imports(tree)
    unpackings = dict(_unpackings(tree, imports))
    if 4 in unpackings and 5 not in unpackings:
        raise ValueError(
            f"{options.script}, line {unpackings[4]}, takes four values from its loader, as YOLOv7 and YOLOv5 up to "
            "6.0 do; yolo_dali gives the five of YOLOv5 6.2 and later, so add `, _` after the fourth name"
        )
    swapping = _Swapping(set(imports.values()), _device(options.arguments))
    writer = options.video_codec and writer_of(options.video_codec)

    def run_script() -> int:
        if options.replay:
            work_ahead()
        if writer:
            cv2.VideoWriter = writer  # type: ignore[misc, assignment]
        sys.meta_path.insert(0, swapping)
        sys.argv[:] = [str(options.script), *options.arguments]
        sys.path.insert(0, str(script.resolve().parent))
        sys.modules["__main__"] = module = types.ModuleType("__main__")
        module.__file__ = str(script)
        exec(compile(tree, str(script), "exec", dont_inherit=True), vars(module))
        if not (swapping.has_swapped or "yolo_dali" in imports.values()):
            log.warning("%s never imported YOLOv5's %s, so nothing was swapped", options.script, ", ".join(LOADERS))
        return 0

    return run_script


class _Swapping(importlib.abc.MetaPathFinder):
    """Puts our loaders into YOLOv5's module, and into those that the script takes its loaders from, as they load."""

    def __init__(self, named: Collection[str], device: str | None) -> None:
        self._named, self._device, self.has_swapped = named, device, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._named and not f".{name}".endswith(YOLOV5_MODULE):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _load(self, execute_module: Callable[[types.ModuleType], None], module: types.ModuleType) -> None:
        execute_module(module)
        for name in LOADERS.keys() & vars(module).keys():
            opening = functools.partialmethod(LOADERS[name].__init__, device=self._device)
            loader = type(name, (LOADERS[name],), {"__init__": opening}) if self._device else LOADERS[name]
            setattr(module, name, loader)
            self.has_swapped = True


def _loader_imports(tree: ast.Module) -> dict[str, str]:
    """Maps each name that the script binds to a loader to the module that it comes from."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    aliases = ((alias, node.module or "") for node in imports for alias in node.names)
    return {alias.asname or alias.name: module for alias, module in aliases if alias.name in LOADERS}


def _unpackings(tree: ast.Module, loader_names: Collection[str]) -> Iterator[tuple[int, int]]:
    """Yields the number of names, and the line, wherever the script unpacks a loader's item."""
    loaders = set(loader_names)

    def is_loader(node: ast.expr) -> bool:
        """Accepts a loader's class, a variable that holds a loader or its item, and calls like `tqdm(dataset)`."""
        if isinstance(node, ast.Call):
            return is_loader(node.func) or (ast.unparse(node.func) in PASS_ITEMS_ON and any(map(is_loader, node.args)))
        return is_loader(node.body) if isinstance(node, ast.IfExp) else ast.unparse(node) in loaders

    bindings = [(node.targets[0], node.value) for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    bindings += [(node.target, node.iter) for node in ast.walk(tree) if isinstance(node, (ast.For, ast.comprehension))]
    for target, source in sorted(bindings, key=lambda binding: (binding[0].lineno, binding[0].col_offset)):
        if is_loader(source):
            loaders.add(ast.unparse(target))
            for names in ast.walk(target):
                if isinstance(names, ast.Tuple) and not any(isinstance(name, ast.Starred) for name in names.elts):
                    yield len(names.elts), names.lineno


def _device(arguments: Sequence[str]) -> str | None:
    """Returns "cpu" if the script is told to use it, else None: YOLOv5 hides all GPUs but the one that it picks."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", nargs="?")
    return "cpu" if str(parser.parse_known_args(arguments)[0].device).strip().lower() in ("cpu", "mps") else None
