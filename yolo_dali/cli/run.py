"""`yolo-dali run`: swaps our loaders into a script as it starts."""

from __future__ import annotations

import argparse
import ast
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from yolo_dali import LoadImages, LoadScreenshots, LoadStreams, Replay

LOADERS = {loader.__name__: loader for loader in (LoadImages, LoadScreenshots, LoadStreams)}
MODEL = "DetectMultiBackend"
PASS_ITEMS_ON = ("enumerate", "iter", "next", "tqdm", "tqdm.tqdm")


def execute(options: argparse.Namespace) -> Callable[[], int]:
    script = options.script.absolute()
    try:
        tree = ast.parse(script.read_bytes(), str(script))
    except SyntaxError as error:
        raise ValueError(f"{options.script} is not a Python script: {error.msg}") from None
    module = types.ModuleType("__main__")
    module.__file__ = str(script)
    swaps = _take_imports(tree, LOADERS)
    if not swaps:
        raise ValueError(f"{options.script} does not import {', '.join(LOADERS)} by name, so there is nothing to swap")
    unpackings = dict(_unpackings(tree, swaps))
    if 4 in unpackings and 5 not in unpackings:
        raise ValueError(
            f"{options.script}, line {unpackings[4]}, takes four values from its loader, as YOLOv7 and YOLOv5 up to "
            "6.0 do; ours give the five of YOLOv5 6.2 and later, so add `, _` after the fourth name"
        )
    for bound_name, (_, loader_name) in swaps.items():
        setattr(module, bound_name, functools.partial(LOADERS[loader_name], device=_device(options.arguments)))
    if options.replay:
        if not (models := _take_imports(tree, [MODEL])):
            raise ValueError(f"{options.script} does not import {MODEL} by name; wrap its model in yolo_dali.Replay")
        for bound_name, (origin, _) in models.items():
            setattr(module, bound_name, functools.partial(_replayed_model, origin))

    def run_script() -> int:
        sys.argv[:] = [str(options.script), *options.arguments]
        sys.path.insert(0, str(script.resolve().parent))
        sys.modules["__main__"] = module
        exec(compile(tree, str(script), "exec", dont_inherit=True), vars(module))
        return 0

    return run_script


def _replayed_model(origin: str, /, *arguments: Any, **settings: Any) -> Replay:
    return Replay(getattr(sys.modules[origin], MODEL)(*arguments, **settings))


def _take_imports(tree: ast.Module, names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Makes the script's imports bind these to unused names. Returns the module and name behind each former one."""
    swaps = {}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
        for alias in node.names:
            if alias.name in names:
                swaps[alias.asname or alias.name] = node.module or "", alias.name
                alias.asname = f"_replaced_{alias.name}"
    return swaps


def _unpackings(tree: ast.Module, loader_names: Collection[str]) -> Iterator[tuple[int, int]]:
    """Yields the number of names, and the line, wherever the script unpacks a loader's item."""
    loaders = set(loader_names)

    def is_loader(node: ast.expr) -> bool:
        """A loader's class, a variable that holds a loader or its item, or a call such as `tqdm(dataset)`."""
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
    """YOLOv5 picks a GPU by hiding the others before it makes a loader, so None finds the same one."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", nargs="?")
    return "cpu" if str(parser.parse_known_args(arguments)[0].device).strip().lower() in ("cpu", "mps") else None
