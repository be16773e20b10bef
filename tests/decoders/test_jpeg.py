"""Damaged JPEGs, and a card that fails."""

import re

import cv2
import numpy as np
import pytest

from harness import corpus, jpegs
from tests import damaged_jpegs
from yolo_dali import LoadImages
from yolo_dali.runtime.errors import CardFailure


def test_5000_damaged_files(card, capsys):
    damaged_jpegs.main("5000")
    report = capsys.readouterr().out
    for route in ("reached the kernels", "are unreadable", "decoded on the card", "the JPEG's compressed data"):
        assert int(re.search(rf"(\d+) {route}", report)[1]) > 300


@pytest.mark.parametrize("restart_mcus", [0, 4])
def test_whatever_libjpeg_complains_of_is_left_to_it(card, tmp_path, capfd, restart_mcus):
    whole, rng = jpegs.Kind(restart_mcus=restart_mcus).encoded(), np.random.default_rng(0)
    complained_of = []
    for index in range(300):
        file = np.frombuffer(whole, np.uint8).copy()
        file[rng.integers(whole.index(b"\xff\xda") + 14, len(whole) - 2)] ^= rng.integers(1, 256, dtype=np.uint8)
        if cv2.imdecode(file, cv2.IMREAD_COLOR) is not None and "Corrupt JPEG" in capfd.readouterr().err:
            file.tofile(path := tmp_path / f"{index}.jpg")
            complained_of.append(path)
    loader = LoadImages(complained_of, 32)
    assert len(list(loader)) > 30
    assert {used.name for used in loader.decoders.values()} == {"opencv"}


@pytest.mark.parametrize("is_warm", [False, True], ids=["in the probe", "later"])
def test_a_passing_failure_costs_only_its_batch(emulated, check, tmp_path, monkeypatch, is_warm):
    path, launch = corpus.image(tmp_path / "i.jpg"), emulated.launch

    def failing(launches, stream=None):
        if (launches := list(launches))[0].name == "guess":
            raise CardFailure("the GPU ran out of memory")
        launch(launches, stream)

    if is_warm:
        check(path, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(emulated, "launch", failing)
        assert check(path, device="cpu").decoders[str(path)].reason == "the GPU ran out of memory"
    assert check(path, device="cpu").decoders[str(path)].name == "nvjpeg"
