"""Runs what the docs show."""

import csv
import json
import re
import runpy

import numpy as np
import pytest
import torch
from nvidia.dali import Pipeline

from parity import corpus, reference
from parity.compare import assert_same_bytes
from tests.live.servers import free_port
from tests.support import REPOSITORY, run_python
from tests.test_fn import expected, on_each_device, samples
from yolo_dali import LoadImages

EXAMPLES = REPOSITORY / "docs/examples"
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
def test_after_the_video_reader(folder):
    clips, boxed = map(samples, recipes["videos"](folder, batch_size=6, num_threads=2, device_id=0).run())
    assert len({clip.shape for clip in clips}) == 3
    for clip, actual in zip(clips, boxed, strict=True):
        assert_same_bytes(actual, np.stack([expected(frame) for frame in clip]))


@on_each_device
def test_after_the_image_decoder(folder, where):
    images, boxed, _, pads = map(
        samples, recipes["photos"](folder, batch_size=3, num_threads=2, **placement(where)).run()
    )
    assert_same_bytes(np.stack(boxed), np.stack([expected(image, 640, 32, False) for image in images]))
    assert np.stack(pads).tolist() == [[0, 140], [139, 0], [0, 205]]


@on_each_device
def test_with_paths_at_run_time(folder, where):
    pipeline = recipes["on_request"](batch_size=4, num_threads=2, **placement(where))
    for name, size_hw in (("2.jpg", (180, 500)), ("1.jpg", (400, 226))):
        (image,), (actual,) = map(samples, pipeline.run(paths=recipes["as_bytes"]([folder / name])))
        assert image.shape[:2] == size_hw
        assert_same_bytes(actual, expected(image))


@on_each_device
def test_the_triton_export_matches_its_config(where, tmp_path):
    recipes["export_for_triton"](tmp_path, **placement(where))
    config = (tmp_path / "letterbox/config.pbtxt").read_text()
    (name, _, _), *outputs = re.findall(r'name: "(\w+)" data_type: TYPE_(\w+) dims: \[ (.*?) \]', config)
    pipeline = Pipeline.deserialize(filename=str(tmp_path / "letterbox/1/model.dali"))
    turned = corpus.with_app1(corpus.image(tmp_path / "i.jpg", (226, 400), grey=True), corpus.exif(6))
    pipeline.feed_input(name, [np.fromfile(turned, np.uint8)])
    results = [samples(batch)[0] for batch in pipeline.run()]
    assert results[2].tolist() == [139, 0]
    for sample, (_, kind, dims) in zip(results, outputs, strict=True):
        assert (sample.dtype, list(sample.shape) or [1]) == (
            kind.lower().replace("fp", "float"),
            json.loads(f"[{dims}]"),
        )


def test_two_shards_under_torchrun(folder, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    result = run_python(*launcher, f"--master-port={free_port()}", EXAMPLES / "sharded.py", folder, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    shards = [[line.split() for line in (tmp_path / f"shard-{rank}.txt").read_text().splitlines()] for rank in (0, 1)]
    assert all(shards)
    whole = [(step.path, step.im.sum()) for step in reference.steps(list(folder.iterdir()), vid_stride=3)]
    assert sorted((path, int(total)) for shard in shards for path, _, total in shard) == sorted(whole)


def untied(predictions):
    """In fp16 scores tie, and which box NMS then keeps is left open."""
    predictions = predictions.float().clone()
    predictions[..., 4] += 1e-7 * torch.arange(predictions.shape[1], device=predictions.device)
    return predictions


def test_batched_detection_finds_yolov5s_boxes(folder, yolov5, tmp_path):
    source, general = folder / "0.mp4", yolov5.module("utils.general")
    example = runpy.run_path(str(EXAMPLES / "detect_batches.py"))
    predict = example["Model"].__call__
    example["Model"].__call__ = lambda model, images: untied(predict(model, images))
    example["detect"](yolov5.weights(), source, tmp_path / "boxes.csv")
    with (tmp_path / "boxes.csv").open() as file:
        ours = sorted((int(row[1]), int(row[2]), *map(float, row[4:])) for row in csv.reader(file))

    dtype = torch.float16 if torch.cuda.is_available() else torch.float32
    (batch,) = LoadImages(source).batches(32, dtype)
    model = torch.load(yolov5.weights(), batch.images.device, weights_only=False)["model"].float().fuse().to(dtype)
    with torch.inference_mode():
        # cuDNN's arithmetic depends on the batch's size, and on a GPU the example's batches are always full.
        padding = (32 - len(batch)) * torch.cuda.is_available()
        predictions = untied(model(torch.nn.functional.pad(batch.images, (0,) * 7 + (padding,)))[0])
        theirs = [
            (number, int(box[5]), *general.scale_boxes((384, 640), box[None, :4], (360, 640)).round()[0].tolist())
            for number in range(len(batch))
            for box in general.non_max_suppression(predictions[number, None], max_det=9999)[0]
        ]
    assert len(ours) > 20
    assert ours == sorted(theirs)


def test_the_readme_snippets(folder, tmp_path, monkeypatch):
    (tmp_path / "videos").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(snippet, {})
