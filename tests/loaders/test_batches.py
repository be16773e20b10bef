"""batches(), sampling by time, and shards."""

import copy
import math
import pickle
import weakref
from fractions import Fraction

import cv2
import numpy as np
import pytest
import torch

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages
from yolo_dali.decoders.nvdec import Nvdec


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    corpus.image(root / "photo.jpg", corpus.SIZE_HW)
    corpus.video(root / "a.mp4", count=20)
    corpus.video(root / "b.avi", count=10, codec="mpeg4", seed=1)
    corpus.video(root / "c.mp4", (300, 150), 10, seed=2)
    return root


def joined(batches, name):
    return [item for batch in batches for item in getattr(batch, name)]


def test_batches_hold_the_frames_of_plain_iteration(folder, device):
    loader = LoadImages(folder, 128, vid_stride=3, device=device)
    batches, items = list(loader.batches(4)), list(loader)
    assert [len(batch) for batch in batches] == [4, 4, 3, 4]  # The third ends where the shape changes.
    assert {batch.images.device for batch in batches} == {loader.device}
    assert joined(batches, "paths") == [item[0] for item in items]
    numbers = [0, 2, 5, 8, 11, 14, 17, 0, 3, 6, 9, 0, 3, 6, 9]
    assert joined(batches, "frame_numbers") == numbers
    assert joined(batches, "timestamps") == [round(number / 30, 6) for number in numbers]
    for image, original, item in zip(joined(batches, "images"), joined(batches, "originals"), items, strict=True):
        assert_same_bytes(image, item[1])
        assert_same_bytes(original, item[2])


def test_without_originals_the_images_are_the_same(folder, device):
    loader = LoadImages(folder, 128, device=device)
    for lean, full in zip(list(loader.batches(8, originals=False)), loader.batches(8), strict=True):
        assert torch.equal(lean.images, full.images)
        assert (lean.paths, lean.frame_numbers, lean.geometries) == (full.paths, full.frame_numbers, full.geometries)
        assert (lean.originals, len(full.originals)) == ([], len(full))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_floats_are_detect_pys(folder, device, dtype):
    loader = LoadImages(folder / "a.mp4", device=device)
    expected = torch.from_numpy(np.stack([item[1] for item in loader])).to(loader.device).to(dtype)
    expected /= 255
    (batch,) = loader.batches(32, dtype)
    assert batch.images.dtype == dtype
    assert torch.equal(batch.images, expected)


def test_boxes_map_back(tmp_path):
    paths = [corpus.image(tmp_path / "a.png", (854, 1280)), corpus.image(tmp_path / "b.png", (220, 320))]
    (batch,) = LoadImages(paths).batches(2)
    boxes = torch.tensor([[10, 20, 110, 120], [-5, 0, 700, 448]])
    assert batch.to_source(boxes, 0).tolist() == [[20, 19, 220, 219], [0, 0, 1280, 854]]
    assert batch.to_source(boxes, torch.tensor([1, 0])).tolist() == [[5, 8, 55, 58], [0, 0, 1280, 854]]
    assert batch.to_source(boxes[0], 1).tolist() == [5, 8, 55, 58]
    with pytest.raises(ValueError, match=r"got \(2, 3\)"):
        batch.to_source(boxes[:, :3], 0)


@pytest.mark.parametrize("auto", [True, False])
@pytest.mark.parametrize("kind", ["tensor", np.float32, np.float64])
def test_boxes_map_back_as_in_yolov5(yolov5, tmp_path, auto, kind):
    for seed, size_hw in enumerate([(427, 640), (214, 321), (141, 211), (500, 333), (37, 901), (1080, 1920)]):
        corpus.image(tmp_path / f"{seed}.bmp", size_hw)
    random, scale_boxes = np.random.default_rng(0), yolov5.module("utils.general").scale_boxes
    for batch in LoadImages(tmp_path, auto=auto).batches(6):
        rows, indices = random.uniform(-20, 660, (500, 7)), random.integers(len(batch), size=500)
        rows = torch.tensor(rows).float().to(batch.images.device) if kind == "tensor" else rows.astype(kind)
        before, actual = rows.tolist(), batch.to_source(rows, indices)
        assert (type(actual), actual.dtype, rows.tolist()) == (type(rows), rows.dtype, before)
        for index, frame in enumerate(batch.originals):
            expected = scale_boxes(batch.images.shape[2:], rows[indices == index], frame.shape)
            assert actual[indices == index].tolist() == expected.tolist()


def test_bad_batch_arguments(folder):
    with pytest.raises(ValueError, match="size must be"):
        LoadImages(folder).batches(0)
    with pytest.raises(ValueError, match=r"got torch\.int32"):
        LoadImages(folder).batches(4, torch.int32)
    with pytest.raises(ValueError, match="transforms"):
        LoadImages(folder, transforms=np.copy).batches(4)
    with pytest.raises(ValueError, match="not both"):
        LoadImages(folder, interval=1, vid_stride=2)


@pytest.mark.parametrize("interval", [0.01, 1 / 3, 0.5, 4])
def test_interval_at_a_steady_rate(long_clip, device, interval):
    loader = LoadImages(long_clip, 64, device=device, interval=interval)
    batches, frames = list(loader.batches(32)), reference.frames(long_clip)
    numbers = list(range(0, 300, max(round(30 * interval), 1)))
    assert joined(batches, "frame_numbers") == numbers
    assert next(loader)[4].startswith(f"video 1/1 (1/{len(numbers)})")
    assert_same_bytes(np.stack(joined(batches, "originals")), np.stack([frames[number] for number in numbers]))


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.ts"])
def test_interval_goes_by_timestamps(tmp_path, device, name):
    path = corpus.video(tmp_path / name, times=[0, 1, 2, 14, 16, 17, 80, 89, 91, 92], count=10)
    (batch,) = LoadImages(path, 64, device=device, interval=0.5).batches(32)
    assert batch.frame_numbers == [0, 4, 6, 8]
    seconds = [round(at, 6) for _, at in reference.timed_frames(path)]
    assert batch.timestamps == [seconds[number] for number in batch.frame_numbers]


@pytest.mark.parametrize("sampling", [{"interval": 4}, {"vid_stride": 121}], ids=str)
def test_gops_without_a_wanted_frame_are_not_decoded(long_clip, card, monkeypatch, sampling):
    fed, feed = [], Nvdec.feed
    monkeypatch.setattr(
        Nvdec, "feed", lambda self, packets, *others: fed.extend(packets) or feed(self, packets, *others)
    )
    assert len(list(LoadImages(long_clip, 64, fallback=False, **sampling))) >= 2
    assert 2 <= len(fed) <= 15


@pytest.mark.parametrize("shards", [2, 3, 7])
def test_shards_share_out_the_unsharded_frames(folder, device, shards):
    def frames(**shard):
        batches = list(LoadImages(folder, 64, vid_stride=3, device=device, **shard).batches(8))
        images = [image.sum().item() for image in joined(batches, "images")]
        return list(zip(joined(batches, "paths"), joined(batches, "frame_numbers"), images, strict=True))

    parts = [frames(shard_id=shard, num_shards=shards) for shard in range(shards)]
    assert sorted(frame for part in parts for frame in part) == sorted(frames())
    assert max(len({frame[0] for frame in part}) for part in parts) == math.ceil(4 / shards)


@pytest.mark.parametrize(
    "settings",
    [{}, {"vid_stride": 7}, {"interval": 0.4}, {"interval": 0.01}, {"start": 0.5, "end": 1.2, "vid_stride": 2},
     {"start": 1, "interval": 0.25}, {"start": 99}, {"shard_id": 1, "num_shards": 2, "vid_stride": 4}],
)  # fmt: skip
def test_total_frames_is_right_for_steady_videos(tmp_path, settings):
    corpus.image(tmp_path / "a.png")
    corpus.video(tmp_path / "b.mp4", (32, 32), 50)
    corpus.video(tmp_path / "c.mp4", (32, 32), 31, rate=25)
    loader = LoadImages(tmp_path, 32, device="cpu", **settings)
    assert loader.total_frames == sum(map(len, loader.batches(32)))


def test_each_frame_has_its_sources_rate(tmp_path, device):
    corpus.image(tmp_path / "a.jpg")
    for name, rate in {"b.mp4": Fraction(30000, 1001), "c.mkv": 25, "d.ts": 50, "e.avi": 12, "f.flv": 15}.items():
        corpus.video(tmp_path / name, rate=rate)
    batches = list(LoadImages(tmp_path, 64, auto=False, device=device).batches(7))
    paths = joined(batches, "paths")
    assert joined(batches, "fps") == [0.0] + [cv2.VideoCapture(path).get(cv2.CAP_PROP_FPS) for path in paths[1:]]


def test_a_batch_and_its_frames_can_be_pickled(tmp_path, device):
    video = corpus.video(tmp_path / "v.mp4", count=2)
    (batch,) = LoadImages(video, 64, device=device).batches(8, crops=[(0, 0, 9, 9), (5, 5, 50, 50)])
    loaded = pickle.loads(pickle.dumps(batch))
    for twin in (loaded, copy.copy(batch), copy.deepcopy(batch)):
        assert twin.images.device == (torch.device("cpu") if twin is loaded else batch.images.device)
        assert_same_bytes(twin.images, batch.images.cpu().numpy())
        assert_same_bytes(np.stack(twin.originals), np.repeat(reference.frames(video), 2, axis=0))
        assert twin.originals[0] is twin.originals[1]
        for name in ("paths", "frame_numbers", "timestamps", "geometries", "fps"):
            assert getattr(twin, name) == getattr(batch, name)
    assert_same_bytes(loaded.originals[2].tensor(), reference.frames(video)[1])


@pytest.fixture
def mixed_shapes(tmp_path):
    shapes = [(48, 96), (96, 48), (96, 96)]
    for index in range(30):
        corpus.image(tmp_path / f"{index:02}.jpg", shapes[2 if index == 1 else index % 2], seed=index)
    corpus.video(tmp_path / "v.mp4", (160, 320), 5)
    return tmp_path


def test_photos_wait_for_others_of_their_shape(mixed_shapes, device):
    loader = LoadImages(mixed_shapes, 64, device=device)
    ordered = [(batch.paths[0], batch.images[0]) for batch in loader.batches(1)]
    batches = list(loader.batches(8, in_order=False))
    assert sorted(map(len, batches)) == [1, 4, 6, 8, 8, 8]
    assert sorted(index for batch in batches for index in batch.indices) == [*range(35)]
    for batch in batches:
        for index, path, image in zip(batch.indices, batch.paths, batch.images, strict=True):
            assert (path, image.tolist()) == (ordered[index][0], ordered[index][1].tolist())


def test_a_rare_shape_waits_only_within_the_budget(mixed_shapes, device):
    batches = LoadImages(mixed_shapes, 64, device=device, memory_budget=100_000).batches(
        99, originals=False, in_order=False
    )
    seen = [index for batch in batches for index in batch.indices]
    assert seen != sorted(seen)
    assert max(abs(place - index) for place, index in enumerate(seen)) < 12


def test_keeping_some_files_leaves_their_frames(tmp_path):
    paths = [str(corpus.video(tmp_path / f"{name}.mp4")) for name in "abc"]
    for kept, numbers in [(paths[1:2], [0, 3, 6]), (paths[::-2], [2, 5, 0, 3, 6]), ([], [])]:
        loader = LoadImages(paths * 2, 32, vid_stride=3, device="cpu")
        loader.keep(kept)
        assert [number for batch in loader.batches(9) for number in batch.frame_numbers] == numbers
    with pytest.raises(ValueError, match="not among"):
        loader.keep(paths)


def test_a_batch_that_the_caller_drops_is_freed_at_once(folder, device):
    batches = LoadImages(folder / "a.mp4", 128, device=device).batches(4)
    dropped = weakref.ref(next(batches))
    assert dropped() is None
    assert len(next(batches)) == 4
