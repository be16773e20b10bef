"""What people do with `cap`, against YOLOv5's own loader. Every parity test also compares its position."""

import itertools

import cv2
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes, assert_same_steps
from yolo_dali import FallbackError, LoadImages

FRAMES, MSEC = cv2.CAP_PROP_POS_FRAMES, cv2.CAP_PROP_POS_MSEC
# What is done to the capture, by the number of yields so far.
HABITS = {
    "start late": {0: lambda cap: cap.set(FRAMES, 30)},
    "seek while on an image": {1: lambda cap: cap.set(MSEC, 1000)},
    "skip ahead twice": dict.fromkeys((4, 9), lambda cap: cap.set(FRAMES, cap.get(FRAMES) + 11)),
    "go back": {12: lambda cap: cap.set(FRAMES, 0)},
    "seek past the end": {3: lambda cap: cap.set(MSEC, 60_000)},
    "seek in the second video": {23: lambda cap: cap.set(FRAMES, 20), 64: lambda cap: cap.set(FRAMES, 20)},
    "grab and read": {5: lambda cap: cap.grab(), 7: lambda cap: int(cap.read()[1].sum())},
    "look again": {5: lambda cap: int(cap.retrieve()[1].sum()), 8: lambda cap: cap.get(cv2.CAP_PROP_FRAME_TYPE)},
    "release": {6: lambda cap: cap.release()},
    "a setting that files lack": {2: lambda cap: (cap.set(cv2.CAP_PROP_BUFFERSIZE, 1), cap.isOpened())},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    corpus.image(root / "photo.jpg")
    corpus.video(root / "a.mp4", count=60, options={"g": "12"})
    corpus.video(root / "b.mkv", count=40, seed=1)
    corpus.video(root / "c.avi", count=10, seed=2)
    return root


def handled(loader, habit, answers):
    steps = reference.steps_of(loader)
    for yields in itertools.count():
        if yields in habit:
            answers.append(habit[yields](loader.cap))
        if (step := next(steps, None)) is None:
            return
        yield step


@pytest.mark.parametrize("vid_stride", [1, 3])
@pytest.mark.parametrize("habit", HABITS)
def test_as_in_yolov5(yolov5, folder, device, habit, vid_stride):
    real = yolov5.module("utils.dataloaders").LoadImages(str(folder), 64, vid_stride=vid_stride)
    habit = {yields: act for yields, act in HABITS[habit].items() if yields * vid_stride < 70}
    ours, answers, expected = LoadImages(folder, 64, vid_stride=vid_stride, device=device), [], []
    assert assert_same_steps(handled(ours, habit, answers), handled(real, habit, expected)) > 10
    assert answers == expected != []


def test_only_the_file_that_was_moved_goes_to_opencv(folder, card):
    loader = LoadImages(folder, 64)
    for _, _, _, cap, _ in loader:
        cap.get(MSEC), cap.set(cv2.CAP_PROP_BUFFERSIZE, 1)
        if (loader.count, loader.frame) == (1, 5):
            cap.set(FRAMES, 50)
    decoders = list(loader.decoders.values())
    assert [used.name for used in decoders] == ["nvjpeg", "opencv", "nvdec", "nvdec"]
    assert (decoders[1].from_frame, "`cap`" in decoders[1].reason) == (50, True)
    assert_same_steps(reference.steps_of(loader), reference.steps(list(folder.iterdir()), 64))


def test_a_seek_holds_for_batches_and_intervals(folder, device):
    loader = LoadImages(folder / "a.mp4", 64, device=device, interval=0.5)
    loader.cap.set(FRAMES, 20)
    (batch,) = loader.batches(8)
    assert batch.frame_numbers == [20, 30, 45]
    assert_same_bytes(batch.originals[1], reference.frames(folder / "a.mp4")[30])


def test_a_seek_is_a_fallback(folder, card):
    loader = LoadImages(folder / "a.mp4", fallback=False)
    next(loader)[3].set(FRAMES, 9)
    with pytest.raises(FallbackError, match="from frame 9"):
        next(loader)


def test_closing_ends_a_file_that_was_moved(folder):
    loader = LoadImages(folder, 64)
    loader.cap.set(FRAMES, 20)
    next(loader), next(loader)
    loader.close()
    assert next(loader, None) is None
