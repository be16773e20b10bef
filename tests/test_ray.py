"""Runs examples/ray_detect.py on a real local Ray, in a network namespace that has only loopback."""

import contextlib
import importlib.util
import os
import shutil
import site
import subprocess
import tempfile
import time
from pathlib import Path

import matplotlib
import psutil
import pytest
import torch

from harness import corpus, reference
from tests.support import REPOSITORY

VIDEO_FRAMES, FRAMES_BEFORE_THE_END = 34, 67  # The worker ends after one file, and one batch of the next.
UNSHARE = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]

DRIVER = """
import fcntl, runpy, socket, struct, sys

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP, IFREQ = 0x8913, 0x8914, 1, struct.Struct("16sH22x")
with socket.socket() as control:
    _, flags = IFREQ.unpack(fcntl.ioctl(control, SIOCGIFFLAGS, IFREQ.pack(b"lo", 0)))
    if not flags & IFF_UP:
        fcntl.ioctl(control, SIOCSIFFLAGS, IFREQ.pack(b"lo", flags | IFF_UP))

import ray

_, gpus, scratch, *sys.argv = sys.argv
ray.init("local", num_cpus=2, num_gpus=int(gpus), include_dashboard=False, object_store_memory=2**28, _temp_dir=scratch)
runpy.run_path(sys.argv[0], run_name="__main__")
ray.shutdown()
"""
FILES = {
    "utils/__init__.py": "",
    "models/common.py": "",
    "detect.py": """
from yolov5.models.common import DetectMultiBackend
from yolov5.detect import *
from utils.general import non_max_suppression
""",
    # In front of YOLOv5's own, to count frames, and to wait in mid-file for the end.
    "utils/general.py": f"""
import os, pathlib, time
from yolov5.utils import general

home, handled = pathlib.Path.home(), 0

def non_max_suppression(*arguments, **options):
    global handled
    if handled >= {FRAMES_BEFORE_THE_END} and not (home / "waiting").exists():
        (home / "pid").write_text(str(os.getpid()))
        (home / "pid").rename(home / "waiting")
        time.sleep(200)
    found = general.non_max_suppression(*arguments, **options)
    handled += len(found)
    with open(home / "handled", "a") as log:
        print(os.getpid(), len(found), found[0].device.type, file=log)
    return found
""",
    "sitecustomize.py": """
import os, socket, sys

LOCAL = {None, "", "localhost", "127.0.0.1", "0.0.0.0", "::1", "::", socket.gethostname()}

def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOCAL:
        with open(os.path.expanduser("~/other-hosts"), "a") as log:
            print(host, sys.argv[:1], file=log)
        raise OSError(f"{host} is not loopback")

sys.addaudithook(refuse_other_hosts)
""",
    # Without this file, Ray asks three clouds' metadata servers where it is, even with its statistics off.
    "ray_bootstrap_config.yaml": "provider: {type: local}",
}
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: use loopback, and look for no route to the internet.
    "TPU_VISIBLE_CHIPS": "",  # Ray asks Google's metadata server about any TPU that it finds.
    "RAY_memory_monitor_refresh_ms": "0",  # Only the test ends a worker.
    "RAY_worker_niceness": "0",  # At Ray's own 15, its workers starve beside other tests.
    "OMP_NUM_THREADS": "1",
    "PYTHONUSERBASE": site.getuserbase(),  # HOME moves, and these must not.
    "MPLCONFIGDIR": matplotlib.get_cachedir(),
}


@pytest.fixture
def home(yolov5):
    """A short path, for Ray's sockets."""
    if not importlib.util.find_spec("ray") or not yolov5.prefix:
        pytest.skip("needs ray[data], and YOLOv5's package")
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs a network namespace")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        for name, text in FILES.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        yield Path(folder)


class Job:
    """Keeps track of the driver's descendants, which outlive it if it fails."""

    def __init__(self, command, log):
        self.log = log
        with open(log, "w") as output:
            self.driver = psutil.Popen(**command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self.processes = {self.driver.pid: self.driver}

    def wait(self, condition=lambda: False, seconds=200):
        deadline = time.monotonic() + seconds
        while self.note_descendants() and not condition():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.2)

    def note_descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.processes |= {child.pid: child for child in self.driver.children(recursive=True)}
        return self.driver.poll() is None

    def close(self):
        self.note_descendants()
        for process in self.processes.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.driver.wait()


def plain_run(yolov5, files, device):
    general = yolov5.module("utils.general")
    model = yolov5.module("models.common").DetectMultiBackend(str(yolov5.weights()), device)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in the actors: the number can change the order of a sum.
    try:
        for step in reference.steps(files):
            image = torch.from_numpy(step.im).to(device).float()[None] / 255
            with torch.no_grad():
                (boxes,) = general.non_max_suppression(model(image), max_det=1000)
            number = step.attributes["frame"] - 1 if step.attributes["mode"] == "video" else 0
            boxes[:, :4] = general.scale_boxes(image.shape[2:], boxes[:, :4], step.im0.shape).round()
            yield step.path, number, boxes.tolist()
    finally:
        torch.set_num_threads(threads)


def test_every_frame_comes_once_though_a_worker_is_ended(yolov5, home, tmp_path):
    files = [corpus.video(tmp_path / f"{seed}.mp4", (64, 1280), VIDEO_FRAMES, seed=seed) for seed in range(2)]
    files += [corpus.image(tmp_path / f"{seed}.jpg", (100 + 90 * seed, 700), seed=seed) for seed in range(3)]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    example = [REPOSITORY / "examples/ray_detect.py", yolov5.weights(), tmp_path, home / "out"]
    command = yolov5.command("-c", DRIVER, int(device.type == "cuda"), home, *example)
    command["args"][:0] = UNSHARE
    paths = f"{home}:{command['env']['PYTHONPATH']}"
    command["cwd"] = home
    command["env"] |= {**SETTINGS, "HOME": str(home), "PYTHONPATH": paths}

    with contextlib.closing(Job(command, home / "log")) as job:
        expected = sorted(plain_run(yolov5, files, device))
        job.wait((home / "waiting").exists)
        assert (home / "waiting").exists(), job.log.read_text()
        job.note_descendants()
        ended = job.processes[int((home / "waiting").read_text())]
        ended.kill()
        job.wait()
        assert job.driver.returncode == 0, job.log.read_text()

    rows = importlib.import_module("pyarrow.parquet").read_table(home / "out").to_pylist()
    actual = sorted((row["path"], row["frame"], row["boxes"]) for row in rows)
    assert [row[:2] for row in actual] == [row[:2] for row in expected]
    assert actual == expected
    assert sum(len(boxes) for path, _, boxes in actual if path.endswith(".mp4")) > 20
    pids, counts, devices = zip(*map(str.split, (home / "handled").read_text().splitlines()), strict=True)
    assert set(pids) > {str(ended.pid)}
    assert sum(map(int, counts)) > len(actual), "no frame was done twice, so the end did not come in mid-file"
    assert set(devices) == {device.type}
    assert not (home / "other-hosts").exists(), (home / "other-hosts").read_text()
