import os
import shutil
import subprocess

import pytest
import torch

import yolo_dali
from harness import corpus, emulator
from tests.support import our_threads


@pytest.fixture(scope="module", autouse=True)
def card_left_free():
    """A dozen workers share one card with their child processes, so none keeps its decoders for long."""
    yield
    if torch.cuda.is_initialized():
        yolo_dali.release()


@pytest.fixture(scope="session")
def long_clip(tmp_path_factory):
    """Long enough to be cut into several pieces."""
    return corpus.video(
        tmp_path_factory.mktemp("long") / "long.mp4", count=300, options={"g": "30", "sc_threshold": "0"}
    )


@pytest.fixture
def emulated(best_card, monkeypatch):
    """A fresh emulated card, even beside a GPU. Loaders with `device="cpu"` use it."""
    card = emulator.EmulatedCard()
    monkeypatch.setattr("yolo_dali.loaders.base.card_of", lambda device: card)
    return card


@pytest.fixture
def no_threads_left():
    """Stricter than what holds for every test: they must have ended, without the collector or a wait."""
    yield
    assert not our_threads()


@pytest.fixture(scope="session")
def display():
    """The name of a virtual X display."""
    if not shutil.which("Xvfb"):
        pytest.skip("needs Xvfb")
    reader, writer = os.pipe()
    command = ["Xvfb", "-displayfd", str(writer), "-screen", "0", "640x480x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, pass_fds=[writer], stderr=subprocess.DEVNULL) as server, open(reader) as pipe:
        os.close(writer)
        yield f":{int(pipe.readline())}"
        server.terminate()
