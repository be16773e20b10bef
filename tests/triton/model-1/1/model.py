"""Written by `yolo-dali triton`. The settings are in config.pbtxt."""

from yolo_dali.triton.model import TritonPythonModel  # noqa: F401
