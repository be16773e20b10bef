"""Living in someone else's program."""

import gc
import shutil
import signal
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from harness import reference
from harness.compare import assert_same_steps
from tests.support import eventually, on_card, our_threads, python_command, run_cleanly, run_python
from yolo_dali import LoadImages


@pytest.fixture
def long_clip(long_clip, tmp_path):
    """A copy that no other test has open."""
    return shutil.copy(long_clip, tmp_path)


def open_files(path):
    return [file for file in psutil.Process().open_files() if file.path == str(path)]


def test_close_releases_threads_and_files(long_clip, device, no_threads_left):
    with LoadImages([long_clip] * 20, device=device, memory_budget=2**22) as loader:
        next(loader)
        assert our_threads()
        assert open_files(long_clip)
    assert not our_threads()
    assert not open_files(long_clip)
    assert next(loader, None) is None


def test_a_dropped_loader_stops_without_the_collector(long_clip, device, no_threads_left):
    gc.disable()
    try:
        next(iter(LoadImages([long_clip] * 20, device=device, memory_budget=2**22)))
        eventually(lambda: not our_threads(), 15)
        assert not open_files(long_clip)
    finally:
        gc.enable()


def test_loaders_side_by_side_on_other_threads(long_clip, device):
    def compare(size):
        return assert_same_steps(reference.steps_of(loaders[size]), reference.steps([long_clip], size))

    loaders = {size: LoadImages(long_clip, size, device=device) for size in (64, 96, 128)}
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(compare, loaders)) == [300] * 3


def test_close_from_another_thread_ends_the_loop(long_clip, device):
    loader = LoadImages([long_clip] * 1000, 64, device=device)
    with ThreadPoolExecutor(1) as pool:
        consumed = pool.submit(lambda: sum(1 for _ in loader))
        eventually(lambda: loader.frame > 5)
        loader.close()
        assert 5 < consumed.result(30) < 300_000


def test_exit_without_close(long_clip, best_card):
    code = """
        import sys, yolo_dali
        loaders = [yolo_dali.LoadImages([sys.argv[1]] * 50, 64, output=kind) for kind in ("numpy", "torch")]
        kept = [next(loader) for loader in loaders]
    """
    result = run_python("-c", on_card(code), long_clip)
    assert (result.returncode, result.stderr) == (0, "")


def test_ctrl_c(long_clip, best_card):
    code = """
        import sys, yolo_dali
        for index, _ in enumerate(yolo_dali.LoadImages([sys.argv[1]] * 10_000, 64)):
            if index == 5:
                print(flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(**python_command("-c", on_card(code), long_clip), **pipes) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        errors = child.communicate(timeout=60)[1]
    assert child.returncode == -signal.SIGINT
    assert errors.count("Traceback") == 1
    assert errors.endswith("KeyboardInterrupt\n")


def test_a_forked_child_gets_an_error_and_exits(long_clip, best_card):
    code = """
        import os, sys, yolo_dali
        loader = yolo_dali.LoadImages([sys.argv[1]] * 3, 64, memory_budget=2**22)
        next(loader)
        if not os.fork():
            try:
                next(loader)
            except RuntimeError as error:
                print(error)
            loader.close()
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), sum(1 for _ in iter(loader.__next__, None)))
    """
    message, outcome = run_cleanly(on_card(code), long_clip).splitlines()
    assert "before a fork" in message
    assert outcome == "7 899"


def test_a_forked_child_keeps_its_c_output_and_its_exit_handlers(long_clip, best_card):
    code = """
        import ctypes, os, sys
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"handler")), None)
        import harness.emulator, yolo_dali
        harness.emulator.install()
        next(loader := yolo_dali.LoadImages(sys.argv[1], 64))
        if not os.fork():
            libc.puts(b"buffered")
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_cleanly(code, long_clip, PYTHONUNBUFFERED="").split() == ["buffered", "handler", "7", "handler"]


DATASET = """
    import sys, torch, yolo_dali
    from harness import compare, reference

    class Frames(torch.utils.data.IterableDataset):
        loader = yolo_dali.LoadImages(sys.argv[1], 64, device=sys.argv[2] or None)
        frames = loader.frames

        def __iter__(self):
            count = compare.assert_same_steps(reference.steps_of(self.loader), reference.steps([sys.argv[1]], 64))
            yield f"{count} {self.loader.decoders[sys.argv[1]]}"

    if sys.argv[3:]:
        next(yolo_dali.LoadImages(sys.argv[1]))
    print(*torch.utils.data.DataLoader(Frames(), None, num_workers=2, multiprocessing_context="fork"), sep="\\n")
"""


def test_a_loader_that_is_built_before_a_fork_works_in_the_children(long_clip, best_card):
    code = DATASET if torch.cuda.is_available() else on_card(DATASET)  # Looking for a GPU would start CUDA.
    outcomes = run_cleanly(code, long_clip, "").splitlines()
    assert [outcome.startswith("300 Decoder(name='nvdec'") for outcome in outcomes] == [True, True]


def test_workers_yield_batches(long_clip, best_card):
    code = """
    import sys, numpy, torch, yolo_dali
    from harness import compare, reference

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            with yolo_dali.LoadImages(sys.argv[1], 64, vid_stride=10, fallback=False) as loader:
                yield from loader.batches(8)

    workers = torch.utils.data.DataLoader(Batches(), None, num_workers=1, timeout=100, multiprocessing_context="fork")
    batches = list(workers)
    actual = [pair for batch in batches for pair in zip(batch.images, batch.originals)]
    for (image, original), step in zip(actual, reference.steps([sys.argv[1]], 64, vid_stride=10), strict=True):
        compare.assert_same_bytes(image, step.im)
        compare.assert_same_bytes(original, step.im0)
    print(len(actual), torch.cuda.is_initialized())
    """
    assert run_cleanly(code if torch.cuda.is_available() else on_card(code), long_clip) == "30 False\n"


def test_a_cpu_loader_works_in_the_children_of_a_parent_that_has_been_reading(long_clip):
    assert run_cleanly(DATASET, long_clip, "cpu", "read first").count("300 Decoder(name='ffmpeg'") == 2


@pytest.mark.gpu
def test_children_of_a_parent_that_started_cuda_fall_back_or_say_why_not(long_clip):
    assert run_cleanly(DATASET, long_clip, "", "read first").count("300 Decoder(name='ffmpeg', reason=\"CUDA was") == 2
    assert "'spawn' method" in run_python("-c", textwrap.dedent(DATASET), long_clip, "cuda", "read first").stderr


def test_a_child_frees_nothing_that_its_parents_other_threads_held(best_card):
    code = """
    import os, threading
    from harness import emulator

    card, own = emulator.best_card(), threading.local()
    is_holding, may_end = threading.Event(), threading.Event()

    def hold():
        own.resource = threading.Event()
        card.when_dropped(own.resource, os.write, 1, b"freed ")
        is_holding.set()
        may_end.wait()

    (thread := threading.Thread(target=hold)).start()
    is_holding.wait()
    if not os.fork():
        os._exit(0)
    os.wait()
    os.write(1, b"forked ")
    may_end.set()
    thread.join()
    """
    assert run_cleanly(code) == "forked freed "


@pytest.mark.parametrize("holder", ["types.SimpleNamespace", "threading.local"])
def test_a_child_starts_while_another_thread_holds_cameras(long_clip, holder):
    code = f"""
    import os, sys, threading, types, psutil, yolo_dali

    own, is_holding, may_end = {holder}(), threading.Event(), threading.Event()

    def hold():
        own.loader = yolo_dali.LoadStreams(sys.argv[1], device="cpu")
        next(iter(own.loader))
        is_holding.set()
        may_end.wait()
        own.loader.close()

    (thread := threading.Thread(target=hold, daemon=True)).start()
    is_holding.wait()
    if not (pid := os.fork()):
        os._exit(7)
    ended, hung = psutil.wait_procs([psutil.Process(pid)], 30)
    for child in hung:
        child.kill()
    may_end.set()
    thread.join()
    print([int(child.returncode) for child in ended])
    """
    assert run_cleanly(code, long_clip) == "[7]\n"


def test_spawned_workers(long_clip, tmp_path):
    (tmp_path / "workers.py").write_text("""
import multiprocessing, sys, yolo_dali

def count(path):
    return sum(1 for _ in yolo_dali.LoadImages(path, 64))

if __name__ == "__main__":
    count(sys.argv[1])
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        print(pool.map(count, [sys.argv[1]] * 2))
""")
    result = run_python(tmp_path / "workers.py", long_clip)
    assert result.stdout == "[300, 300]\n", result.stderr


@pytest.mark.gpu
def test_importing_starts_no_cuda(long_clip):
    code = """
        import os, sys, yolo_dali
        from cuda.bindings import driver
        print(driver.cuDeviceGetCount()[0].name)
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        print(yolo_dali.LoadImages(sys.argv[1]).device)
    """
    assert run_cleanly(code, long_clip).split() == ["CUDA_ERROR_NOT_INITIALIZED", "cpu"]
