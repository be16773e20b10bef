import functools
import random
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import eventually
from yolo_dali import LoadImages
from yolo_dali.events import Decoded
from yolo_dali.pipeline.ordered import Budget, Schedule
from yolo_dali.render.pictures import Picture
from yolo_dali.threads import Crew

PICTURE = Picture.from_bgr(np.zeros((10, 10, 3), np.uint8))


def submit_all(schedule, lengths, concurrency):
    def work(file, task):
        pauses = random.Random(file)
        for number in range(lengths[file]):
            task.reserve(PICTURE.format.nbytes)
            time.sleep(pauses.random() / 5000)
            task.emit(Decoded(file, PICTURE, number))

    for file in range(len(lengths)):
        schedule.submit(functools.partial(work, file), 100, concurrency)
    schedule.complete()


@settings(max_examples=60)
@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 20_000), st.integers(1, 6), st.integers(1, 8))
def test_events_come_in_order_within_the_budget(lengths, total_bytes, concurrency, batch):
    schedule = Schedule(crew := Crew(), Budget(total_bytes))
    crew.spawn(submit_all, schedule, lengths, concurrency)
    taken = [
        (event.file, event.number) for events in iter(lambda: schedule.take(batch, 900, 0), []) for event in events
    ]
    crew.close()
    assert taken == [(file, number) for file, length in enumerate(lengths) for number in range(length)]
    assert schedule.peak_bytes <= schedule.budget.pictures + PICTURE.format.nbytes


def test_a_failed_task_is_raised_to_the_reader():
    schedule = Schedule(crew := Crew(), Budget(1000))
    schedule.submit(lambda task: 1 / 0, 0, 1)
    with pytest.raises(ZeroDivisionError):
        schedule.take(1, 1, 0)
    crew.close()


def test_a_waiting_consumer_holds_look_ahead_to_the_budget(long_clip, card):
    budget = 2**21
    with LoadImages([long_clip] * 5, 64, memory_budget=budget, fallback=False) as loader:
        next(loader)
        time.sleep(1)
    assert budget // 4 < loader._pass.peak_bytes < budget


def test_pieces_are_decoded_side_by_side_on_reused_decoders(long_clip, card, monkeypatch):
    made, make = [], card.video_decoder
    monkeypatch.setattr(card, "video_decoder", lambda: made.append(1) or make())
    with LoadImages([long_clip] * 5, 64, fallback=False) as loader:
        eventually(lambda: next(loader) and len(made) >= 2)
        assert sum(1 for _ in iter(loader.__next__, None)) > 0
    with card.working():
        assert len(made) <= 2 * card.video_limits("h264").engines
