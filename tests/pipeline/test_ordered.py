import functools
import gc
import random
import threading
import time
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import eventually
from yolo_dali import LoadImages
from yolo_dali.decoders import nvdec
from yolo_dali.decoders.events import Failed, Problem, Rendered
from yolo_dali.pipeline.ordered import Job, OrderedQueue
from yolo_dali.runtime.threads import ThreadGroup
from yolo_dali.video.sampling import Position

FRAME = torch.zeros(300, dtype=torch.uint8)


def frames(file, count, made=None):
    pauses = random.Random(file)
    for number in range(count):
        time.sleep(pauses.random() / 5000)
        if made is not None:
            made.append(1)
        yield Rendered(file, [Position(number)], None, FRAME, None)


def submit_all(queue, jobs):
    for job in jobs:
        queue.submit(job)
    queue.complete()


@settings(max_examples=60)
@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 20_000), st.integers(1, 6), st.integers(0, 5000))
def test_events_come_in_order_within_the_budget(lengths, budget, concurrency, result_bytes):
    queue, made, taken = OrderedQueue(group := ThreadGroup(), budget), [], []
    work = [functools.partial(frames, file, length, made) for file, length in enumerate(lengths)]
    group.spawn(
        "test", submit_all, queue, [Job(file, each, 300, result_bytes, concurrency) for file, each in enumerate(work)]
    )
    for event in iter(queue.take, None):
        taken.append((event.file, event.positions[0].number))
        time.sleep(0.0003)
        assert (len(made) - len(taken)) * FRAME.nbytes <= budget + FRAME.nbytes
    group.close()
    assert taken == [(file, number) for file, length in enumerate(lengths) for number in range(length)]


def test_a_later_jobs_error_waits_for_the_earlier_frames():
    has_failed = threading.Event()

    def slow():
        assert has_failed.wait(30)
        yield from frames(0, 3)

    def failing():
        yield Problem(1, "before")
        has_failed.set()
        raise ZeroDivisionError

    queue = OrderedQueue(group := ThreadGroup(), 10**6)
    submit_all(queue, [Job(0, slow, concurrency=2), Job(1, failing, concurrency=2)])
    assert [type(event) for event in iter(queue.take, None)] == [Rendered] * 3 + [Problem, Failed]
    group.close()


def test_a_replaced_files_jobs_end_and_later_files_stay():
    queue = OrderedQueue(group := ThreadGroup(), 10**6)
    jobs = [Job(file, functools.partial(frames, file, 10**9 if file == 0 else 2), 0, 900, 2) for file in [0] * 9 + [1]]
    group.spawn("test", submit_all, queue, jobs)
    queue.take()
    queue.replace(Job(0, functools.partial(frames, 0, 1)))
    assert [event.file for event in iter(queue.take, None)] == [0, 1, 1]
    group.close()


@pytest.fixture
def held_bytes(card, monkeypatch):
    """Counts the card's buffers that are alive."""
    sizes, allocate = {}, card.empty

    def recorded(*shape):
        storage = (buffer := allocate(*shape)).untyped_storage()
        sizes[key := object()] = storage.nbytes()
        weakref.finalize(storage, sizes.pop, key)
        return buffer

    monkeypatch.setattr(card, "empty", recorded)
    return lambda: sum(list(sizes.values()))


def settled(measure):
    readings = [-1, measure()]
    while readings[-1] != readings[-2] or not readings[-1]:
        time.sleep(1)
        readings.append(measure())
    return readings[-1]


@pytest.mark.parametrize("budget", [2**22, 2**26])
def test_a_waiting_consumer_holds_look_ahead_to_the_budget(long_clip, held_bytes, budget):
    with LoadImages([long_clip] * 20, 64, memory_budget=budget, fallback=False) as loader:
        next(loader.batches(1))
        assert budget // 16 < settled(held_bytes) < budget


def test_without_originals_no_full_size_frame_waits(long_clip, held_bytes, monkeypatch):
    monkeypatch.setattr("yolo_dali.pipeline.videos.MAX_RUN_FRAMES", 8)

    def look_ahead(originals):
        with LoadImages(long_clip, 32, fallback=False) as loader:
            batch = next(batches := loader.batches(1, originals=originals))
            assert len(batch.originals) == originals
            held = settled(held_bytes)
            assert sum(map(len, batches)) == 299
        return held

    full_size = 300 * 160 * 208 * 3 // 2
    assert 4 * look_ahead(False) < full_size < look_ahead(True)


def test_one_files_pieces_are_decoded_side_by_side(long_clip, card, monkeypatch):
    feed, first_places = nvdec.Nvdec.feed, set()

    def meeting(decoder, packets, *arguments):
        if arguments:  # Not the start of a decoder.
            first_places.add(packets[0].place)
            eventually(lambda: len(first_places) > 1, 20)
        return feed(decoder, packets, *arguments)

    monkeypatch.setattr(nvdec.Nvdec, "feed", meeting)
    monkeypatch.setattr("yolo_dali.pipeline.videos.MAX_RUN_FRAMES", 60)
    assert sum(map(len, LoadImages(long_clip, 64, fallback=False).batches(32))) == 300


def test_close_frees_the_buffers_without_the_garbage_collector(long_clip, held_bytes, monkeypatch):
    monkeypatch.setattr("yolo_dali.render.renderer.MAX_IDLE_BYTES", 0)
    gc.disable()
    try:
        with LoadImages(long_clip, 64, fallback=False) as loader:
            next(loader)
            assert held_bytes()
        assert not held_bytes()
    finally:
        gc.enable()
