"""Writes the model's folder, and reads its settings back. Folders that a release wrote must go on loading."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

MODEL_PY = '''"""Written by `yolo-dali triton`. The settings are in config.pbtxt."""

from yolo_dali.triton.model import TritonPythonModel  # noqa: F401
'''


@dataclass(frozen=True)
class Settings:
    """The paths are absolute, or empty. A threshold that is None is the model's default."""

    img_size: list[int]
    max_frames: int
    stride: int = 32
    auto: bool = True
    root: str = ""
    weights: str = ""
    yolov5: str = ""
    conf_thres: float | None = None
    iou_thres: float | None = None
    half: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Settings:
        texts = {name: value["string_value"] for name, value in config["parameters"].items()}
        own = ((field, texts[field.name]) for field in fields(cls) if field.name in texts)
        return cls(**{field.name: text if field.type == "str" else json.loads(text) for field, text in own})

    def outputs(self) -> dict[str, tuple[str, list[int]]]:
        """Returns each output's type and shape, by its name."""
        if self.weights:
            own = {"boxes": ("FP32", [-1, 6]), "box_counts": ("INT32", [-1])}
        else:
            size_hw = [-1, -1] if self.auto else self.img_size
            own = {"images": ("UINT8", [-1, 3, *size_hw])}
            own |= {"resized_hw": ("INT32", [-1, 2]), "padding_xy": ("INT32", [-1, 2])}
        return own | {
            "source_hw": ("INT32", [-1, 2]),
            "frame_numbers": ("INT64", [-1]),
            "timestamps": ("FP64", [-1]),
            "next_frame": ("INT64", [1]),
            "damage": ("UINT8", [-1]),
        }


def write(folder: Path, settings: Settings) -> None:
    if folder.exists():
        raise FileExistsError(f"{folder} exists; remove it, or choose another --name")
    outputs = (
        f'name: "{name}" data_type: TYPE_{kind} dims: {dims}' for name, (kind, dims) in settings.outputs().items()
    )
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in asdict(settings).items()}
    parameters = (  # JSON's quoting is also protobuf's.
        f'key: "{name}" value: {{ string_value: {json.dumps(text, ensure_ascii=False)} }}'
        for name, text in texts.items()
    )
    inputs = ['name: "file" data_type: TYPE_UINT8 dims: [-1] optional: true']
    lists = _list("input", inputs) + _list("output", outputs) + _list("parameters", parameters)
    # Triton's default is an instance for each GPU. They would take a client's pages in turns, and each open its file.
    lists += _list("instance_group", ["kind: KIND_MODEL count: 1"])
    config = f'backend: "python"\nmax_batch_size: 0\n{lists}'.encode()
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.py").write_text(MODEL_PY, encoding="ascii")
    (folder / "config.pbtxt").write_bytes(config)


def _list(name: str, items: Iterable[str]) -> str:
    return f"{name} [\n" + ",\n".join(f"  {{ {item} }}" for item in items) + "\n]\n"
