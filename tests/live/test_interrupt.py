"""PyAV is as we found it whenever no camera is connected."""

import time

import av.container.core
import pytest

from tests.live import servers
from tests.support import eventually, run_cleanly
from yolo_dali import LoadStreams


def test_importing_changes_nothing_in_pyav():
    code = """
        import importlib, pkgutil, sys, av
        def contents():
            return {(name, key): id(value) for name in modules for key, value in vars(sys.modules[name]).items()}
        modules = [name for name in sys.modules if name.partition(".")[0] == "av"]
        before = contents()
        import yolo_dali.live
        for module in pkgutil.iter_modules(yolo_dali.live.__path__, "yolo_dali.live."):
            importlib.import_module(module.name)
        print(before.items() - contents().items())
    """
    assert run_cleanly(code) == "set()\n"


def test_the_last_camera_gives_the_clock_back(keep, wide, no_threads_left):
    with pytest.raises(AssertionError, match="refused"):
        LoadStreams(f"rtsp://127.0.0.1:{servers.free_port()}/cam", device="cpu")
    assert av.container.core.time is time
    with LoadStreams([keep(servers.HastyCamera(wide)).url for _ in range(2)], device="cpu", timeout=120) as loader:
        for name in list(loader.sources):
            assert av.container.core.time is not time
            loader.remove(name)
        eventually(lambda: av.container.core.time is time)
