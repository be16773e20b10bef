"""The options and fixtures that parity/ and tests/ share."""

import collections
import gc
import logging
import math
import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

# Before torch is imported. Its idle threads would spin on the cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("harness.compare", "harness.yolov5_oracle")

from harness import cache, compare, emulator, reference, report, yolov5_oracle  # noqa: E402
from yolo_dali import LoadImages  # noqa: E402
from yolo_dali.loaders import base  # noqa: E402
from yolo_dali.runtime.logs import fallback_log  # noqa: E402

TOOLS = yolov5_oracle.REPOSITORY / ".ci/cache/tools/bin"  # .ci/install puts MediaMTX here.
os.environ["PATH"] += f"{os.pathsep}{TOOLS}"

pytest_plugins = ["harness.detect_runs"]

LEAKED, LEAK_SECONDS = pytest.StashKey(), 40  # OpenCV may wait 30 s for a camera.
SLOWEST = ("tests/test_manual.py", "tests/test_ray.py", "tests/triton/test_server.py")  # Each takes a minute or more.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="turn every skip into a failure")
    parser.addoption("--yolov5", metavar="DIR", help="use this YOLOv5 checkout's own loader as the reference")
    parser.addoption("--splices", metavar="N", type=int, default=40, help="how many spliced videos to try")
    parser.addoption("--report", metavar="DIR", type=Path, help="write report.md and pictures of differences here")


def pytest_configure(config):
    # A shell starts background jobs deaf to Ctrl-C, and the children that the tests interrupt would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    checkout = config.getoption("yolov5")
    if checkout and not Path(checkout, "utils/dataloaders.py").is_file():
        raise pytest.UsageError(f"--yolov5: {checkout} is not a YOLOv5 checkout: it has no utils/dataloaders.py")
    compare.PICTURES = config.getoption("report") or compare.PICTURES
    if cache.VARIABLE not in os.environ:
        os.environ[cache.VARIABLE] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(os.environ.pop(cache.VARIABLE)))


@pytest.hookimpl(trylast=True)  # The order depends on how many tests -m and -k leave.
def pytest_collection_modifyitems(config, items):
    # The parity suite passes `--no-skips` on any machine, so what only a card can show is left out without one.
    if not torch.cuda.is_available():
        left_out = [item for item in items if item.get_closest_marker("gpu") and item.path.parent.name == "parity"]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
    items[:] = _scheduled(items, getattr(config, "workerinput", {}).get("workercount", 1))


def _scheduled(items, workers):
    """Each worker starts on an equal slice of this order, and one that runs out takes the end of another's slice."""
    slowest = [item for item in items if item.nodeid.startswith(SLOWEST)]
    rest = [item for item in items if not item.nodeid.startswith(SLOWEST)]
    # The camera tests mostly wait. At the front, one worker has them while the others keep the cores busy.
    rest.sort(key=lambda item: item.path.parent.name != "live")
    # The last worker begins with the slowest tests. Near the end of the run, they would leave a core idle.
    last_slice = len(items) - math.ceil(len(items) / workers)
    return rest[:last_slice] + slowest + rest[last_slice:]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    result = yield
    if result.skipped and item.config.getoption("no_skips"):
        result.outcome, result.longrepr = "failed", f"--no-skips forbids this: {result.longrepr[2]}"
    return result


def pytest_terminal_summary(terminalreporter, config):
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else emulator.EmulatedCard.name
    terminalreporter.write_line(f"The GPU path ran on {card}.")
    if folder := config.getoption("report"):
        results = [r for kind in ("passed", "failed", "error", "skipped") for r in terminalreporter.stats.get(kind, [])]
        folder.mkdir(parents=True, exist_ok=True)
        source = "your YOLOv5 checkout" if config.getoption("yolov5") else "harness/reference.py"
        (folder / "report.md").write_text(report.markdown(results, card, source), encoding="utf-8")


def pytest_unconfigure(config):
    """Ends the run with one line about the skipped tests, in place of a line for each."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (skipped := reporter.stats.get("skipped")) and not hasattr(config, "workerinput"):
        reporter.write_line(report.left_out([result.longrepr[2] for result in skipped]))


@pytest.fixture(autouse=True)
def fallbacks_are_logged():
    """The commands silence this logger, and a process gives each reason once."""
    fallback_log.setLevel(logging.NOTSET)
    base.reasons_logged.clear()


@pytest.fixture(autouse=True)
def cudnn_as_in_a_new_process():
    """`LoadStreams` turns this on, as YOLOv5's does. A later test's model would then give other bits than a child's."""
    yield
    torch.backends.cudnn.benchmark = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Fails the test that leaves threads behind, and not a later one."""
    blamed = item.config.stash.setdefault(LEAKED, set())

    def have_ended():
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("yolo_dali ")} - blamed
        for thread in filter(threading.Thread.is_alive, threads):  # One that is still starting cannot be joined.
            thread.join(0.2 / len(threads))
        return threads.isdisjoint(threading.enumerate())

    yield
    item.funcargs = {}  # pytest keeps them until the report is made.
    deadline = time.monotonic() + LEAK_SECONDS
    while not have_ended():
        gc.collect()
        if time.monotonic() > deadline:
            blamed.update(threading.enumerate())
            pytest.fail("this test leaves threads of yolo_dali running")


@pytest.fixture(scope="session")
def best_card():
    if not torch.cuda.is_available() and not shutil.which(emulator.COMPILER):
        pytest.skip("needs a GPU, or a C++ compiler to emulate one")
    return emulator.best_card()


@pytest.fixture
def card(best_card, monkeypatch):
    """Loaders made in the test take the GPU path: on the GPU, or on the emulator where there is none."""
    return emulator.install(monkeypatch.setattr)


@pytest.fixture(params=["card", "cpu"])
def device(request):
    """The `device` argument for each of the two paths."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue("card")
    return None


@pytest.fixture(scope="session")
def yolov5(request, tmp_path_factory):
    root = yolov5_oracle.find_root(request.config.getoption("yolov5"))
    if root is None:
        pytest.skip("needs YOLOv5")
    return yolov5_oracle.Yolov5(root, tmp_path_factory.mktemp("yolov5"))


@pytest.fixture
def check(request, record_property):
    """Asserts that LoadImages equals the reference on some files. Returns the spent loader.

    `decoder` is the one that every file must get on the GPU path, or "cpu" for either of those.
    """

    def expected_steps(paths, **shared):
        if not request.config.getoption("yolov5"):
            return reference.steps(paths, **shared)
        loaders = request.getfixturevalue("yolov5").module("utils.dataloaders")
        return reference.steps_of(loaders.LoadImages(list(map(str, paths)), **shared))

    def check(paths, decoder=None, *, device=None, output="numpy", memory_budget=None, **shared):
        if device is None:
            request.getfixturevalue("card")
        paths = paths if isinstance(paths, list) else [paths]
        frames = collections.Counter()

        def counted(loader):
            for step in reference.steps_of(loader):
                frames[loader.decoders[step.path].name] += 1
                yield step

        with LoadImages(paths, device=device, output=output, memory_budget=memory_budget, **shared) as loader:
            assert compare.assert_same_steps(counted(loader), expected_steps(paths, **shared)) > 0
        if decoder:
            names = {
                "cpu" if used.is_fallback and (device or decoder == "cpu") else used.name
                for used in loader.decoders.values()
            }
            assert names == {"cpu" if device else decoder}, loader.decoders
        for name, count in frames.items():
            record_property(
                name if name in ("ffmpeg", "opencv") or torch.cuda.is_available() else f"{name}, emulated", count
            )
        return loader

    return check


@pytest.fixture
def ahead(card, monkeypatch):
    """Work ahead is done on the CPU too. Lists, for each call of a model, whether a result from ahead was used."""
    from yolo_dali.ahead import lookahead

    used, call = [], lookahead.Lookahead.__call__

    def noted(own, *arguments):
        outputs = call(own, *arguments)
        used.append(own._last is not None)
        return outputs

    monkeypatch.setattr(lookahead, "DEVICE_TYPES", ("cuda", "cpu"))
    monkeypatch.setattr(lookahead.Lookahead, "__call__", noted)
    return used
