"""Runs the programs in examples."""

import json
import re
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch

from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.detect import spots
from tests.live.servers import free_port
from tests.support import REPOSITORY, detect_py_boxes, run_python
from tests.test_fn import expected, on_each_device, samples
from yolo_dali import Detector, LoadImages

EXAMPLES = REPOSITORY / "examples"
recipes = runpy.run_path(str(EXAMPLES / "recipes.py"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    for seed, size_hw in enumerate([(360, 640), (400, 226), (180, 500)]):
        corpus.video(root / f"{seed}.mp4", size_hw, 8, seed=seed)
        corpus.image(root / f"{seed}.jpg", size_hw, seed=seed)
    return root


def placement(where):
    return {"decoder": "mixed", "device_id": 0} if where == "gpu" else {"decoder": "cpu", "device_id": None}


@pytest.mark.gpu
def test_after_the_video_reader(folder, tmp_path):
    """No size is a multiple of 16 both ways, so each video is coded larger than it is shown."""

    def batches(source, size, count):
        pipeline = recipes["videos"](source, batch_size=size, num_threads=2, device_id=0)
        for _ in range(count):
            yield list(map(samples, pipeline.run()))

    alone = []  # Each file holds two sequences.
    for video in sorted(folder.glob("*.mp4")):
        (own_folder := tmp_path / video.stem).mkdir()
        shutil.copy(video, own_folder)
        ((clips, _),) = batches(own_folder, 2, 1)
        alone += [(clip, np.stack([expected(frame) for frame in clip])) for clip in clips]
    assert [clip.shape[:3] for clip, _ in alone[::2]] == [(4, 360, 640), (4, 400, 226), (4, 180, 500)]
    assert len({clip.tobytes() for clip, _ in alone}) == 6

    for size in (6, 5, 4):  # With the last two, a place in the batch changes its size from run to run.
        pairs = (pair for batch in batches(folder, size, 20) for pair in zip(*batch, strict=True))
        for place, (clip, boxed) in zip(range(20 * size), pairs, strict=True):
            assert_same_bytes(clip, alone[place % 6][0])
            assert_same_bytes(boxed, alone[place % 6][1])


@on_each_device
def test_after_the_image_decoder(folder, where):
    pipeline = recipes["photos"](folder, batch_size=3, num_threads=2, **placement(where))
    images, boxed, _, pads = map(samples, pipeline.run())
    assert_same_bytes(np.stack(boxed), np.stack([expected(image, 640, 32, False) for image in images]))
    assert np.stack(pads).tolist() == [[0, 140], [139, 0], [0, 205]]


@on_each_device
def test_with_paths_at_run_time(folder, where):
    pipeline = recipes["on_request"](batch_size=4, num_threads=2, **placement(where))
    for name, size_hw in (("2.jpg", (180, 500)), ("1.jpg", (400, 226))):
        (image,), (actual,) = map(samples, pipeline.run(paths=recipes["as_bytes"]([folder / name])))
        assert image.shape[:2] == size_hw
        assert_same_bytes(actual, expected(image))


def test_two_shards_under_torchrun(folder, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    result = run_python(*launcher, f"--master-port={free_port()}", EXAMPLES / "sharded.py", folder, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    shards = [[line.split() for line in (tmp_path / f"shard-{rank}.txt").read_text().splitlines()] for rank in (0, 1)]
    assert all(shards)
    whole = [(step.path, step.im.sum()) for step in reference.steps(list(folder.iterdir()), vid_stride=3)]
    assert sorted((path, int(total)) for shard in shards for path, _, total in shard) == sorted(whole)


def test_batched_detection_finds_yolov5s_boxes(folder, yolov5, monkeypatch, capsys):
    source, general, common = folder / "1.mp4", yolov5.module("utils.general"), yolov5.module("models.common")
    monkeypatch.setitem(sys.modules, "utils.general", general)
    monkeypatch.setitem(sys.modules, "models.common", common)
    monkeypatch.setattr(sys, "argv", ["", str(yolov5.weights()), str(source)])
    runpy.run_path(str(EXAMPLES / "detect_boxes.py"))
    ours = [json.loads(line.split(" ", 2)[2]) for line in capsys.readouterr().out.splitlines() if "1.mp4" in line]
    assert sum(map(len, ours)) > 20
    assert ours == list(detect_py_boxes(yolov5, source))


def test_tiles_cover_the_picture(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(folder / "0.jpg")])
    example = runpy.run_path(str(EXAMPLES / "tiles.py"), run_name="__main__")
    assert capsys.readouterr().out == "[0] [[100.0, 274.0, 200.0, 360.0]]\n[0] [[100.0, 88.0, 200.0, 188.0]]\n"
    for size_hw in ((2160, 3840), (1281, 1280), (720, 5000)):
        covered = np.zeros(size_hw, bool)
        for x1, y1, x2, y2 in example["overlapping_tiles"](size_hw):
            assert covered[y1:y2, x1:x2].shape == tuple(np.minimum(size_hw, 1280))
            covered[y1:y2, x1:x2] = True
        assert covered.all()


def test_counting_people(yolov5, folder, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers")

    def walking(name, *walkers):
        """Each is a row, a direction and a class."""
        steps = [[(4 * (n if way > 0 else 29 - n), row, kind) for row, way, kind in walkers] for n in range(30)]
        return corpus.video(tmp_path / name, (128, 128), images=[spots.picture((128, 128), each) for each in steps])

    door = walking("door.mp4", (8, 1, 0), (48, 1, 0), (96, -1, 0))
    yard = walking("yard.mp4", (8, -1, 0), (64, 1, 2))
    monkeypatch.setattr(sys, "argv", ["", str(yolov5.weights()), str(folder / "1.mp4")])
    count = runpy.run_path(str(EXAMPLES / "count_people.py"), run_name="__main__")["count"]
    assert re.search(r"1.mp4: \d+ in, \d+ out", capsys.readouterr().out)
    detector = Detector(spots.Spots(), 128, iou_thres=0.3, yolov5=yolov5.root)
    for source, names in ((door, [str(door)]), ({"door": door, "yard": yard}, ["door", "yard"])):
        counts = {name: (line.in_count, line.out_count) for name, line in count(detector, source).items()}
        assert counts == dict(zip(names, [(2, 1), (0, 1)], strict=False))


def test_your_own_graph_feeds_a_model_normalised_frames(folder):
    example, seen = runpy.run_path(str(EXAMPLES / "own_graph.py")), []
    model = torch.nn.Identity()
    for path, frame, output in example["scores"](model, folder):
        seen.append((path, frame, output.cpu().numpy()))
    steps = list(reference.steps(LoadImages(folder).files, 224, auto=False))
    assert [frame for _, frame, _ in seen] == [0, 0, 0, *range(8), *range(8), *range(8)]
    mean, std = (np.reshape(example[name], (3, 1, 1)) for name in ("IMAGENET_MEAN", "IMAGENET_STD"))
    for (path, _, output), step in zip(seen, steps, strict=True):
        assert path == step.path
        assert_same_bytes(np.rint(output * std + mean).astype(np.uint8), step.im)
