import os
import sys

import pytest

from yolo_dali import LoadImages, switching


@pytest.fixture(autouse=True)
def usual_interval():
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.004)
    yield
    sys.setswitchinterval(before)


def microseconds():
    return pytest.approx(1e6 * sys.getswitchinterval(), abs=1.5)


@pytest.mark.parametrize(("is_on_card", "during"), [(True, 100), (False, 4000)])
def test_the_interval_is_short_only_while_the_card_decodes_video(long_clip, card, is_on_card, during, monkeypatch):
    if not is_on_card:
        monkeypatch.setenv("OPENCV_FFMPEG_CAPTURE_OPTIONS", "ignore_editlist;1")
    with LoadImages([long_clip] * 20, memory_budget=2**20) as loader:
        next(loader)
        assert microseconds() == during
    assert microseconds() == 4000


def test_the_last_holder_restores_it():
    with switching.promptly():
        with switching.promptly():
            pass
        assert microseconds() == 100
    assert microseconds() == 4000


def test_what_the_program_sets_meanwhile_stays():
    with switching.promptly():
        sys.setswitchinterval(0.02)
    assert microseconds() == 20_000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_the_usual_interval():
    with switching.promptly():
        if not (child := os.fork()):
            os._exit(microseconds() != 4000)
        assert os.waitpid(child, 0)[1] == 0
