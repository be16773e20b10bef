import ast

import pytest

from harness.yolov5_oracle import REPOSITORY

# From the top down, as in docs/architecture.md. Whatever is not named lies beneath them all.
LAYERS = [
    {"cli"}, {"triton"}, {"detect"}, {"ultralytics"}, {"ahead"}, {"inference", "encode"}, {"fn"}, {"loaders"},
    {"live"}, {"pipeline"}, {"decoders"}, {"video"}, {"render"}, {"device"},
]  # fmt: skip
# The folders of the repository that each one may import, besides itself.
MAY_IMPORT = {
    "yolo_dali": set(),
    "harness": {"yolo_dali"},
    "benchmarks": {"yolo_dali", "harness"},
    "parity": {"yolo_dali", "harness"},
    "tests": {"yolo_dali", "harness", "benchmarks"},
}


def depth(part):
    return next((index for index, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("yolo_dali"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_the_folders_beneath_it(folder):
    forbidden = MAY_IMPORT.keys() - MAY_IMPORT[folder] - {folder}
    files = (REPOSITORY / folder).rglob("*.py")
    assert [(path, name) for path in files for name in imported_packages(path) if name in forbidden] == []


def test_imports_run_one_way():
    package = REPOSITORY / "yolo_dali"
    edges = {
        (path.relative_to(package).parts[0].removesuffix(".py"), part)
        for path in package.rglob("[!_]*.py")
        for part in imported_parts(path)
    }
    assert ("loaders", "pipeline") in edges
    assert [(user, used) for user, used in edges if depth(used) < depth(user)] == []
