"""The class that Triton's Python backend loads. Written models import it by this name.

Tensors pass by DLPack, since some builds of the backend garble NumPy 2's arrays, and abort on string tensors.
"""

import ctypes
import json
import os
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import torch
import triton_python_backend_utils as backend
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined, unused-ignore]

from yolo_dali.triton.repository import Settings
from yolo_dali.triton.service import Answer, Refusal, Service

NO_PINNED_POOL = re.compile(r"--pinned-memory-pool-byte-size[= ]0( |$)")


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        settings = Settings.of(json.loads(arguments["model_config"]))
        devices = {"GPU": f"cuda:{arguments['model_instance_device_id']}", "CPU": "cpu"}
        self._service = Service(settings, devices.get(arguments["model_instance_kind"]))
        has_gpu = self._service.device.type == "cuda"
        backend.Logger.log_info(f"yolo_dali: {arguments['model_name']} runs on {self._service.device}")
        # Where its CUDA pool is full, Triton takes pinned memory for an ensemble's tensor, and leaves it unwritten.
        self._stays_on_gpu = bool(NO_PINNED_POOL.search(" ".join(psutil.Process(os.getppid()).cmdline())))
        if has_gpu and not (self._stays_on_gpu or settings.weights):
            backend.Logger.log_info(
                "yolo_dali: `images` goes through the host; --pinned-memory-pool-byte-size=0 keeps it on the GPU"
            )

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return [self._response(request) for request in requests]

    def finalize(self) -> None:
        self._service.close()

    def _response(self, request: Any) -> Any:
        try:
            file = backend.get_input_tensor_by_name(request, "file")
            content = None if file is None else from_dlpack(file.to_dlpack()).cpu().numpy().tobytes()
            answer = self._service.answer(json.loads(request.parameters()), content)
            return backend.InferenceResponse(self._tensors(answer))
        except Refusal as refusal:
            error = backend.TritonError(str(refusal), backend.TritonError.INVALID_ARG)
        except Exception as failure:
            backend.Logger.log_error(traceback.format_exc().encode(errors="backslashreplace").decode())
            error = backend.TritonError(f"the server failed with {type(failure).__name__}; its log has the cause")
        return backend.InferenceResponse([], error)

    def _tensors(self, reply: Answer) -> list[Any]:
        if "images" in reply and (images := reply["images"]).is_cuda:
            torch.cuda.current_stream(images.device).synchronize()
            reply = reply if self._stays_on_gpu else reply | {"images": images.cpu()}
        return [backend.Tensor.from_dlpack(name, _capsule(tensor)) for name, tensor in reply.items()]


def _capsule(tensor: torch.Tensor) -> Any:
    if len(tensor):
        return to_dlpack(tensor)
    # Triton checks even an empty tensor's strides, and only a slice keeps them in every version of torch and NumPy.
    capsule = tensor.new_empty(1, *tensor.shape[1:]).numpy()[:0].__dlpack__()
    # Triton frees the tensor, but gives the capsule a name at which NumPy's destructor would log a traceback.
    ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
    return capsule
