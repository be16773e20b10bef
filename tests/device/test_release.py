"""What outlives a loader, and giving it back."""

import gc

import pytest
import torch

import yolo_dali
from harness import corpus, reference
from harness.compare import assert_same_steps
from harness.stand_in_driver import ENGINES
from tests.support import eventually
from yolo_dali import LoadImages
from yolo_dali.device.card import PinnedBlocks
from yolo_dali.render import dali_pipeline, renderer


def test_decoders_stay_warm_within_their_bound(emulated, tmp_path):
    clips = [corpus.video(tmp_path / f"{side}.mp4", (side, 64), 2) for side in range(32, 32 + 20 * 16, 16)]
    list(LoadImages(clips[0], 64, device="cpu"))
    (warm,) = emulated.driver.sessions
    list(LoadImages(clips[0], 64, device="cpu"))
    assert list(emulated.driver.sessions) == [warm]
    list(LoadImages(clips, 64, device="cpu", fallback=False))
    assert len(emulated.driver.sessions) == 2 * ENGINES
    yolo_dali.release()
    assert not emulated.driver.sessions
    assert not emulated.driver.parsers
    assert emulated.keep(PinnedBlocks).total_bytes == 0


def test_a_running_loader_goes_on(card, long_clip, tmp_path):
    paths = [long_clip, *(corpus.image(tmp_path / f"{n}.jpg", seed=n) for n in range(9))]

    def released(steps):
        for index, step in enumerate(steps):
            if index % 100 == 1:
                yolo_dali.release()
            yield step

    loader = LoadImages(paths, 64, memory_budget=2**22)
    assert assert_same_steps(released(reference.steps_of(loader)), reference.steps(paths, 64)) == 309


@pytest.mark.gpu
def test_the_cards_memory_comes_back(long_clip):
    yolo_dali.release()
    before = torch.cuda.memory_reserved()
    with LoadImages([long_clip] * 3) as loader:
        assert sum(map(len, loader.batches(32))) == 900
    next(LoadImages(long_clip).batches(1))
    assert torch.cuda.memory_reserved() > before
    eventually(lambda: yolo_dali.release() or torch.cuda.memory_reserved() <= before)


@pytest.mark.parametrize(("limit_bytes", "expected_builds"), [(renderer.MAX_IDLE_BYTES, 1), (1000, 3)])
def test_only_a_small_pipeline_serves_the_next_loader(
    emulated, check, tmp_path, monkeypatch, limit_bytes, expected_builds
):
    builds, build = [], dali_pipeline.pad_and_permute
    monkeypatch.setattr(
        dali_pipeline, "pad_and_permute", lambda *given, **named: builds.append(1) or build(*given, **named)
    )
    monkeypatch.setattr(renderer, "MAX_IDLE_BYTES", limit_bytes)
    check(corpus.image(tmp_path / "a.jpg"), device="cpu", img_size=64)
    check(corpus.video(tmp_path / "b.mp4"), device="cpu", img_size=160, output="torch")
    check(corpus.image(tmp_path / "c.jpg", (300, 200)), device="cpu", img_size=96)
    assert len(builds) == expected_builds


def test_a_pass_that_has_ended_keeps_no_pipeline(long_clip):
    before, loader = set(dali_pipeline._built), LoadImages(long_clip, 64, device="cpu")
    items = iter(loader)
    next(items)
    assert len(set(dali_pipeline._built) - before) > 0
    assert len(list(items)) == 299
    gc.collect()
    eventually(lambda: set(dali_pipeline._built) <= before)
