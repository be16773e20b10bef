"""`LoadStreams.batches`."""

import itertools
import time

import numpy as np
import pytest
import torch

from harness import reference
from harness.compare import assert_same_bytes
from tests.live.servers import Footage, HastyCamera, HttpCamera
from tests.live.watching import batch_where
from tests.support import eventually
from yolo_dali import LoadStreams


@pytest.mark.parametrize(("dtype", "output"), [(torch.uint8, "numpy"), (torch.float16, "torch")])
def test_batches_of_files_match_the_reference(streams, tmp_path, dtype, output):
    footages = [Footage(tmp_path / "a.mp4", count=12), Footage(tmp_path / "b.mov", count=12, codec="mpeg4")]
    start = time.time()
    loader = streams([footage.path for footage in footages], buffer=True, vid_stride=3, output=output)
    batches = list(loader.batches(dtype))
    assert [batch.frame_numbers for batch in batches] == [[number] * 2 for number in (0, 3, 6, 9)]
    for batch in batches:
        frames = [footage.frames[batch.frame_numbers[0]] for footage in footages]
        boxed = torch.from_numpy(np.stack([reference.boxed(frame, 128) for frame in frames])).to(loader.device)
        assert (batch.images.dtype, batch.images.device) == (dtype, loader.device)
        assert torch.equal(batch.images, boxed if dtype == torch.uint8 else boxed.half() / 255)
        assert_same_bytes(np.stack(batch.originals), np.stack(frames))
        assert (batch.paths, batch.fps) == (loader.sources, [30, 30])
    times = [start - 0.01, *(batch.timestamps[0] for batch in batches), time.time() + 0.01]
    assert (times, loader.count) == (sorted(times), 3)


def test_tuples_and_batches_can_alternate(streams, wide):
    loader = streams(wide.path, buffer=True)
    for number, batch in zip((0, 2), loader.batches(), strict=False):
        assert_same_bytes(batch.images[0], reference.boxed(wide.frames[number], 128))
        assert_same_bytes(next(loader)[1][0], reference.boxed(wide.frames[number + 1], 128))


def test_what_a_batch_includes(streams, keep, wide):
    lost = keep(HttpCamera(wide))
    loader = streams([lost.url, keep(HastyCamera(wide)).url, keep(HttpCamera(wide)).url], timeout=120)
    gone, silent, running = loader.sources
    lost.fault = "down"
    assert eventually(lambda: loader.cameras[0].error)
    batch_where(loader, dict.fromkeys(loader.sources, wide), lambda _: loader.cameras[1].age_seconds > 0.5)
    for include, names in {"fresh": [running], "live": [silent, running], "all": [gone, silent, running]}.items():
        first, second = itertools.islice(loader.batches(include=include), 2)
        assert first.paths == second.paths == names
        for field in ("frame_numbers", "timestamps"):
            (*repeated, earlier), (*again, later) = getattr(first, field), getattr(second, field)
            assert repeated == again
            assert earlier < later or (field == "timestamps" and earlier == later)


def test_boxes_of_a_camera_that_returns_at_another_size(streams, keep, wide, tall):
    loader = streams((camera := keep(HttpCamera(wide))).url)
    camera.footage, camera.fault = tall, "down"
    eventually(lambda: loader.cameras[0].error)
    camera.fault = None
    batch = next(batch for batch in loader.batches() if batch.geometries[0].source_hw == (280, 192))
    frame, place = tall.frames[tall.number_of(batch.originals[0])], batch.geometries[0]
    assert_same_bytes(batch.images[0], reference.boxed(frame, (96, 128), auto=False))
    whole = np.array([[place.left, place.top, place.left + place.resized_hw[1], place.top + place.resized_hw[0]]])
    assert batch.to_source(whole, 0).round().tolist() == [[0, 0, 192, 280]]
    assert loader.cameras[0].error == ""


def test_bad_arguments():
    with pytest.raises(ValueError, match="on_error must be 'raise' or 'retry' or 'skip', got 'ignore'"):
        LoadStreams([], on_error="ignore")
    with LoadStreams([], device="cpu", transforms=np.copy) as loader:
        for arguments, message in [({"dtype": 8}, "dtype must be"), ({"include": "x"}, "include"), ({}, "transforms")]:
            with pytest.raises(ValueError, match=message):
                loader.batches(**arguments)


@pytest.mark.parametrize("auto", [False, True])
def test_crops_of_each_camera(streams, wide, tall, auto):
    def crops(size_hw):
        return [(0, 0, 100, 41), (7, 3, size_hw[1], size_hw[0]), (51, 60, 151, 101)]

    footages = {"wide": wide, "tall": tall}
    loader = streams({name: footage.path for name, footage in footages.items()}, buffer=True, auto=auto)
    batches = list(itertools.takewhile(lambda batch: batch.frame_numbers[0] < 2, loader.batches(crops=crops)))
    assert [len(batch) for batch in batches] == ([4, 1, 1] if auto else [6]) * 2
    seen = []
    for batch in batches:
        for index, (name, number) in enumerate(zip(batch.paths, batch.frame_numbers, strict=True)):
            frame, place = footages[name].frames[number], batch.geometries[index]
            (x1, y1), (height, width) = place.origin_xy, place.source_hw
            expected = reference.boxed(frame[y1 : y1 + height, x1 : x1 + width], 128, auto=auto)
            assert_same_bytes(batch.images[index], expected)
            assert_same_bytes(batch.originals[index], frame)
            seen.append((name, number, batch.to_source(np.array([[0, 0, 999, 999]]), index)[0].tolist()))
    wanted = [(name, list(box)) for name, footage in footages.items() for box in crops(footage.frames[0].shape[:2])]
    assert sorted(seen) == sorted((name, number, box) for name, box in wanted for number in (0, 1))


def test_a_crop_outside_one_camera_names_it_and_leaves_the_loader_open(streams, wide, tall):
    loader = streams({"wide": wide.path, "tall": tall.path}, buffer=True)
    with pytest.raises(ValueError, match="outside a picture that is 192 wide") as caught:
        next(loader.batches(crops=[(0, 0, 300, 100)]))
    assert caught.value.__notes__[0].startswith("The picture is from tall (")
    assert next(loader.batches()).paths == ["wide", "tall"]
