"""A real Triton server on the loopback address, from the wheel that .ci/install fetches, and its real clients."""

import contextlib
import importlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import torch

from harness.yolov5_oracle import REPOSITORY

# These only catch a hang. Each model is a Python that holds torch, and takes seconds to start or end on busy cores.
START_SECONDS, STOP_SECONDS = 200, 120


def find():
    spec = PathFinder.find_spec("pytriton", [str(REPOSITORY / ".ci/cache/triton"), *sys.path])
    return spec and Path(spec.origin).with_name("tritonserver")


class Server:
    def __init__(self, repository, scratch, *flags, shared_memory=None):
        home, self.log = find(), scratch / "triton.log"
        backend = shutil.copytree(home / "backends/python", scratch / "backends/python")
        for stub in (home / f"python_backend_stubs/{sysconfig.get_python_version()}").iterdir():
            shutil.copy(stub, backend)
        # The backend finds Python by PATH, and ignores PYTHONPATH.
        venv.create(python := scratch / "python", symlinks=True)
        (packages,) = python.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text("\n".join([str(REPOSITORY), *map(os.path.abspath, sys.path)]))
        with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as grpc:
            self.ports = {"http": http.getsockname()[1], "grpc": grpc.getsockname()[1]}
        command = [
            home / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={backend.parent}",
        ]
        for protocol, port in self.ports.items():
            command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={port}"]
        if shared_memory:
            mounted = f'mount -t tmpfs -o size={shared_memory} tmpfs /dev/shm && exec "$@"'
            command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, "sh", *command]
        own_libraries, bundled = Path(sysconfig.get_config_var("LIBDIR")), home.parents[1] / "nvidia_pytriton.libs"
        for library in bundled.glob("libpython*"):  # The wheel's is of another patch release than our modules.
            (scratch / library.name).symlink_to(own_libraries / f"libpython{sysconfig.get_python_version()}.so.1.0")
        libraries = [str(own_libraries), str(scratch), str(bundled)]
        environment = os.environ | {
            "OMP_NUM_THREADS": str(torch.get_num_threads()),  # A model's last bits on the CPU depend on it.
            "PATH": os.pathsep.join([str(python / "bin"), os.environ["PATH"]]),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")])),
        }
        with self.log.open("w") as log:
            command += ["--allow-metrics=false", f"--exit-timeout-secs={STOP_SECONDS}", *flags]
            self.process = subprocess.Popen(command, env=environment, cwd=scratch, stdout=log, stderr=log)

    def __enter__(self):
        deadline = time.monotonic() + START_SECONDS
        while not ("Started HTTPService" in self.said() and self._accepts_http()):
            if self.process.poll() is not None or "failed to load" in self.said() or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"Triton did not start:\n{self.said()}")
            time.sleep(0.1)
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS + 20)
        self.process.kill()

    def _accepts_http(self):
        """Triton logs that the service has started before the service's thread has bound its port."""
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports["http"])) == 0

    def said(self):
        return self.log.read_text(errors="replace")

    def replies(self, protocol, model, content=None, **parameters):
        """Follows `next_frame` to the end. Each reply is a dict of arrays."""
        api = importlib.import_module(f"tritonclient.{protocol}")
        inputs = []
        if content is not None:
            inputs = [api.InferInput("file", [len(content)], "UINT8").set_data_from_numpy(np.frombuffer(content, "u1"))]
        with api.InferenceServerClient(f"127.0.0.1:{self.ports[protocol]}") as client:
            while True:
                result = client.infer(model, inputs, parameters=parameters)
                response = result.get_response()
                names = (
                    [o["name"] for o in response["outputs"]]
                    if protocol == "http"
                    else [o.name for o in response.outputs]
                )
                yield (reply := {name: result.as_numpy(name) for name in names})
                if reply["next_frame"][0] < 0:
                    return
                parameters["first_frame"] = int(reply["next_frame"][0])


def write_model(repository, name, config, code=None):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(config)
    if code:
        (repository / name / "1/model.py").write_text(code)


def write_ensemble(repository):
    """The manual's example, whose second model adds up each image, and tells whether it came on the GPU."""
    write_model(repository, "ensemble", (REPOSITORY / "examples/ensemble.pbtxt").read_text())
    config = """
        backend: "python"
        input { name: "input" data_type: TYPE_UINT8 dims: [-1, 3, -1, -1] }
        output { name: "output" data_type: TYPE_FP64 dims: [-1, 2] }
        parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value: { string_value: "no" } }
    """
    code = """if True:
        import torch
        import triton_python_backend_utils as backend

        class TritonPythonModel:
            def execute(self, requests):
                (request,) = requests
                images = torch.from_dlpack(backend.get_input_tensor_by_name(request, "input").to_dlpack())
                sums = images.sum((1, 2, 3)).double().cpu()
                output = torch.stack([sums, torch.full_like(sums, images.is_cuda)], 1)
                return [backend.InferenceResponse([backend.Tensor.from_dlpack("output", torch.to_dlpack(output))])]
    """
    write_model(repository, "your_model", config, code)
