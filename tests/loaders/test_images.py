"""The interface of LoadImages. parity/ holds its pixels to the reference."""

import itertools
import logging
import os
import re
import shutil

import cv2
import numpy as np
import pytest
import torch

from harness import corpus, reference
from harness.compare import assert_same_bytes, assert_same_steps
from yolo_dali import FallbackError, Frame, LoadImages


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    corpus.image(root / "photo.jpg")
    corpus.video(root / "a.mp4", count=10)
    corpus.video(root / "b.mp4", (200, 150), 10, seed=1)
    return root


def test_the_types_are_yolov5s(folder, device):
    loader = LoadImages(folder, device=device)
    assert (len(loader), loader.mode, loader.frame, loader.frames) == (3, "image", 0, 10)
    for path, im, im0, cap, s in loader:
        assert [type(item) for item in (path, im, im0, s)] == [str, np.ndarray, np.ndarray, str]
        assert isinstance(cap, cv2.VideoCapture)
        assert all(array.flags.c_contiguous and array.flags.writeable for array in (im, im0))
    assert next(LoadImages(folder / "photo.jpg", device=device))[3] is None


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_what_is_yielded_belongs_to_the_caller(long_clip, device, output):
    kept = []
    with LoadImages(long_clip, 64, device=device, output=output) as loader:
        for index, (_, im, im0, _, _) in enumerate(loader):
            if index % 2:
                im[:] = np.asarray(im0)[:] = 0
            else:
                kept.append((im, im0))
    for (im, im0), expected in zip(kept, reference.frames(long_clip)[::2], strict=True):
        assert_same_bytes(im0, expected)
        assert_same_bytes(im, reference.boxed(expected, 64))


def test_torch_output_with_a_lazy_original(folder, device):
    loader = LoadImages(folder / "b.mp4", device=device, output="torch")
    _, im, im0, _, _ = next(loader)
    expected = reference.frames(folder / "b.mp4")[0]
    assert (im.dtype, im.device, im0.tensor().device) == (torch.uint8, loader.device, loader.device)
    assert isinstance(im0, Frame)
    assert im0.shape == expected.shape
    loader.close()
    for view in (im0.copy(), np.asarray(im0), im0.tensor()):
        assert_same_bytes(view, expected)


@pytest.mark.gpu
def test_results_are_safe_on_a_busy_stream(long_clip):
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _, im, im0, _, _ in LoadImages(long_clip, output="torch", memory_budget=2**22):
            torch.cuda._sleep(2_000_000)  # The stream lags, so memory that is reused too soon would show.
            sums.append(torch.stack([im.sum(), im0.tensor().sum()]))
        actual = torch.stack(sums).tolist()
    assert actual == [[reference.boxed(frame).sum(), frame.sum()] for frame in reference.frames(long_clip)]


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_transforms_get_the_bgr_array(folder, device, output):
    loader = LoadImages(folder / "a.mp4", transforms=lambda bgr: bgr[::2, :, 0], device=device, output=output)
    for item, expected in zip(loader, reference.frames(folder / "a.mp4"), strict=True):
        assert_same_bytes(item[1], expected[::2, :, 0])


@pytest.mark.parametrize("taken", [0, 1, 3, 9, 99])
def test_each_iter_starts_afresh(folder, device, taken):
    loader = LoadImages(folder, 64, vid_stride=2, device=device)
    list(itertools.islice(loader, taken))
    assert_same_steps(reference.steps_of(loader), reference.steps(list(folder.iterdir()), 64, vid_stride=2))


def test_an_iterator_goes_on_where_it_was(folder):
    items = iter(LoadImages(folder / "a.mp4", 64))
    next(items)
    assert len(list(items)) == 9


@pytest.mark.parametrize(
    "name", ["été 猫", "a b", "cam[1]", "frame%d", "%03d", "http:x", "concat:a|b", "-i", "a\nb", os.fsdecode(b"\xff")]
)
def test_awkward_names(folder, device, tmp_path, monkeypatch, caplog, name):
    caplog.set_level(logging.ERROR, "yolo_dali")  # pytest-xdist cannot pass on a name that is not UTF-8.
    monkeypatch.chdir(tmp_path)
    gif = corpus.video(tmp_path / "plain.gif", codec="gif", pix_fmt="rgb8")
    for source in (folder / "a.mp4", folder / "photo.jpg", gif):
        shutil.copy(source, name + source.suffix)
        expected = [cv2.imread(str(source))] if source.suffix == ".jpg" else reference.frames(source)
        items = list(LoadImages(name + source.suffix, 64, device=device))
        assert items[0][0] == str(tmp_path / name) + source.suffix
        assert_same_bytes(np.stack([item[2] for item in items]), np.stack(expected))


def test_a_sliver_keeps_one_row(check, tmp_path, device):
    check(corpus.image(tmp_path / "i.png", (1, 1280)), device=device)


def test_a_fallback_is_told_and_logged_once(card, tmp_path, caplog):
    paths = [corpus.video(tmp_path / name, codec="mpeg4") for name in ("a.avi", "b.avi")]
    loader = LoadImages(paths)
    list(loader)
    assert [(used.name, "mpeg4" in used.reason) for used in loader.decoders.values()] == [("ffmpeg", True)] * 2
    assert [(r.levelno, "a.avi is decoded by FFmpeg" in r.message) for r in caplog.records] == [(logging.WARNING, True)]


def test_a_forbidden_fallback_raises_at_its_place(card, folder, tmp_path):
    shutil.copy(folder / "a.mp4", tmp_path)
    corpus.video(tmp_path / "b.avi", codec="mpeg4")
    items = iter(LoadImages(tmp_path, fallback=False))
    assert len(list(itertools.islice(items, 10))) == 10
    with pytest.raises(FallbackError, match=r"b\.avi needs FFmpeg, because NVDEC is not exact for mpeg4"):
        next(items)
    assert not list(items)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("img_size", value) for value in (0, -640, 640.5, "640", [640], [1, 2, 3], [640, None], 10**6, True)),
        *(("stride", value) for value in (0, 1.5, None)),
        *(("vid_stride", value) for value in (0, -1, "2")),
        *(("interval", value) for value in (0, -1, float("nan"), float("inf"), "1")),
        *(("device", value) for value in ("gpu", "mps", -1, 1.5, "cuda:99", 99)),
        ("num_shards", 0),
        ("shard_id", 1),
        ("memory_budget", "1G"),
        ("output", "cupy"),
        ("on_error", "ignore"),
        ("transforms", "resize"),
    ],
)
def test_bad_arguments_are_refused_with_their_value(folder, name, value):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(repr(value))}"):
        LoadImages(folder, **{name: value})


def test_sizes_as_yolov5_scripts_pass_them(folder):
    loader = LoadImages(folder, (np.int64(64), 96), stride=torch.tensor(32.0).max(), auto=False)
    assert next(loader)[1].shape == (3, 64, 96)


def test_forty_loaders_log_a_fallback_once(tmp_path, card, caplog):
    path = corpus.image(tmp_path / "a.png")
    assert all(len(list(LoadImages(path, 32))) == 1 for _ in range(40))
    assert caplog.text.count("is decoded by OpenCV") == 1
