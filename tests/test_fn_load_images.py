"""`fn.load_images` in users' own graphs."""

import gc

import cv2
import numpy as np
import pytest
import torch
from nvidia.dali import pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator

import yolo_dali
from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.support import eventually, our_threads

NAMES = yolo_dali.fn.Loaded._fields


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    for number, size_hw in enumerate([(97, 131), (97, 131), (120, 50)]):
        corpus.image(folder / f"{number}.jpg", size_hw, seed=number)
    corpus.video(folder / "a.mp4", count=9)
    corpus.video(folder / "b.mp4", (64, 128), count=5)
    return folder


@pipeline_def(batch_size=4, num_threads=1)
def graph(path, settings):
    return yolo_dali.fn.load_images(path, 96, **settings)


def rows_of(batches):
    return [row for (batch,) in batches for row in zip(*(batch[name].clone() for name in NAMES), strict=True)]


@pytest.mark.parametrize("settings", [{}, {"auto": False}, {"vid_stride": 2, "stride": 8}], ids=str)
def test_each_epoch_gives_yolov5s_frames_and_their_places(folder, device, settings):
    files = yolo_dali.LoadImages(folder).files
    expected = list(reference.steps(files, 96, **settings))
    batches = list(yolo_dali.LoadImages(folder, 96, device=device, **settings).batches(1))
    iterator = DALIGenericIterator(graph(folder, settings | {"device": device}), NAMES, auto_reset=True)
    for _ in range(3):
        for row, step, batch in zip(rows_of(iterator), expected, batches, strict=True):
            (image, geometry, file, frame, seconds), (place,) = row, batch.geometries
            assert_same_bytes(image, step.im)
            assert image.device == batch.images.device
            assert geometry.tolist() == [*step.im0.shape[:2], *place.resized_hw, place.top, place.left]
            assert (files[file], frame, seconds) == (step.path, *batch.frame_numbers, *batch.timestamps)


def test_the_last_batch_is_short_and_reset_starts_afresh(folder, device):
    pipeline = graph(folder, {"auto": False, "device": device})
    for _ in range(2):
        assert [len(pipeline.run()[0]) for _ in range(5)] == [4, 4, 4, 4, 1]
        with pytest.raises(StopIteration):
            pipeline.run()
        pipeline.reset()


def test_shards_share_the_files_and_keep_their_indices(folder):
    shards = [DALIGenericIterator(graph(folder, {"shard_id": n, "num_shards": 2}), NAMES) for n in range(2)]
    files = [[int(row[2]) for row in rows_of(shard)] for shard in shards]
    assert files == [[0, 2, *[4] * 5], [1, *[3] * 9]]


def test_a_lone_photo_and_a_graph_that_uses_only_the_images(folder, device):
    @pipeline_def(batch_size=4, num_threads=1)
    def images():
        return yolo_dali.fn.load_images(folder / "2.jpg", device=device).images

    (batch,) = images().run()
    assert batch.layout() == "CHW"
    assert_same_bytes(np.array(batch.as_cpu()[0]), reference.boxed(cv2.imread(str(folder / "2.jpg"))))


def test_a_dropped_pipeline_stops_its_loader(long_clip):
    pipeline = graph([long_clip] * 3, {"memory_budget": 2**22})
    pipeline.run()
    assert our_threads()
    del pipeline
    gc.collect()
    eventually(lambda: not our_threads())


def test_bad_input_is_named(folder, tmp_path):
    with pytest.raises(RuntimeError, match="call it in a @pipeline_def"):
        yolo_dali.fn.load_images(folder)
    with pytest.raises(ValueError, match="takes no transforms"):
        graph(folder, {"transforms": torch.from_numpy})
    (tmp_path / "bad.jpg").write_text("junk")
    with pytest.raises(AssertionError, match=r"bad\.jpg: it is damaged"):
        graph(tmp_path, {}).run()
