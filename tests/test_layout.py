import ast

from harness.yolov5_oracle import REPOSITORY

# From the top down, as in docs/architecture.md. Whatever is not named lies beneath them all.
LAYERS = [
    {"cli"}, {"triton"}, {"detect"}, {"ultralytics"}, {"ahead"}, {"inference", "encode"}, {"fn"}, {"loaders"},
    {"live"}, {"pipeline"}, {"decoders"}, {"video"}, {"render"}, {"device"},
]  # fmt: skip


def depth(part):
    return next((index for index, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("yolo_dali"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_imports_run_one_way():
    package = REPOSITORY / "yolo_dali"
    edges = {
        (path.relative_to(package).parts[0].removesuffix(".py"), part)
        for path in package.rglob("[!_]*.py")
        for part in imported_parts(path)
    }
    assert ("loaders", "pipeline") in edges
    assert [(user, used) for user, used in edges if depth(used) < depth(user)] == []
