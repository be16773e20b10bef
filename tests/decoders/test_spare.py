import weakref

import cv2
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali.decoders.spare import SpareFrames


@pytest.fixture
def reader(tmp_path):
    def reader(size_hw):
        path = corpus.video(tmp_path / f"{size_hw[0]}.mp4", size_hw, 5)
        capture = cv2.VideoCapture(str(path))
        return lambda spare: capture.grab() and spare.retrieve(capture), list(reference.frames(path))

    return reader


def test_memory_is_reused_only_once_every_view_of_it_is_gone(reader):
    spare, (read, expected) = SpareFrames(), reader((64, 96))
    corner = read(spare)[:8, :8]
    second = read(spare)
    assert_same_bytes(corner, expected[0][:8, :8])
    block = corner.base.base.obj
    del corner
    third = read(spare)
    assert third.base.base.obj is block
    assert_same_bytes(second, expected[1])
    assert_same_bytes(third, expected[2])


def test_a_video_of_another_size_follows(reader):
    spare = SpareFrames()
    for read, expected in map(reader, [(64, 96), (96, 64), (128, 128)]):
        assert_same_bytes(read(spare), expected[0])


def test_a_kept_frame_holds_no_spare_ones(reader):
    spare, (read, expected) = SpareFrames(), reader((64, 96))
    kept, dropped = read(spare), weakref.ref(read(spare).base.base.obj)
    assert dropped() is not None
    del spare
    assert dropped() is None
    assert_same_bytes(kept, expected[0])


def test_a_copy_takes_dropped_memory_only_of_its_own_size():
    spare, (first, second) = SpareFrames(), corpus.noisy((64, 96), 2)
    block = spare.copy(first).base.base.obj
    copy = spare.copy(second)
    assert copy.base.base.obj is block is not second
    assert_same_bytes(copy, second)
    del copy
    assert_same_bytes(spare.copy(tall := next(corpus.noisy((96, 64)))), tall)
