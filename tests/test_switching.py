import os
import sys
import time

import pytest

from tests.support import eventually
from yolo_dali import LoadImages
from yolo_dali.decoders.nvdec import Nvdec
from yolo_dali.runtime import threads


@pytest.fixture(autouse=True)
def usual_interval():
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.004)
    yield
    sys.setswitchinterval(before)


def microseconds():
    return pytest.approx(1e6 * sys.getswitchinterval(), abs=1.5)


def test_the_interval_is_short_only_while_the_card_is_being_fed(long_clip, card, monkeypatch):
    feed, seen = Nvdec.feed, []
    monkeypatch.setattr(Nvdec, "feed", lambda *given: seen.append(microseconds()) or feed(*given))
    with LoadImages([long_clip] * 20, memory_budget=2**20) as loader:
        next(loader)
        assert seen
        assert all(each == 100 for each in seen)
        eventually(lambda: all(time.sleep(0.02) or microseconds() == 4000 for _ in range(10)))


def test_the_last_holder_restores_it():
    with threads.promptly():
        with threads.promptly():
            pass
        assert microseconds() == 100
    assert microseconds() == 4000


def test_what_the_program_sets_meanwhile_stays():
    with threads.promptly():
        sys.setswitchinterval(0.02)
    assert microseconds() == 20_000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_the_usual_interval():
    with threads.promptly():
        if not (child := os.fork()):
            os._exit(microseconds() != 4000)
        assert os.waitpid(child, 0)[1] == 0
