"""Holds the reference, and `letterbox`, to real YOLOv5."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import yolo_dali
from harness import corpus, reference
from harness.compare import assert_same_bytes, assert_same_steps

sizes = st.tuples(st.integers(1, 500), st.integers(1, 500))


@pytest.mark.parametrize(
    "arguments",
    [{}, {"img_size": 250}, {"img_size": [192, 320], "auto": False}, {"stride": 64, "vid_stride": 3}],
    ids=str,
)
def test_the_reference_is_yolov5(yolov5, tmp_path, arguments):
    paths = [
        corpus.video(tmp_path / "b.mp4", (180, 322), 11),
        corpus.video(tmp_path / "c.mp4", count=10, matrix=(90, False)),
        corpus.video(tmp_path / "D.avi", (90, 90), 8, "mpeg4"),
        corpus.with_app1(corpus.image(tmp_path / "z.jpg", (427, 640)), corpus.exif(6)),
        corpus.image(tmp_path / "a.png", (100, 200)),
    ]
    real = yolov5.module("utils.dataloaders").LoadImages(str(tmp_path), **arguments)
    assert assert_same_steps(reference.steps(paths, **arguments), reference.steps_of(real)) > len(paths)


def test_the_suffixes_are_yolov5s(yolov5):
    real = yolov5.module("utils.dataloaders")
    assert (real.IMG_FORMATS, real.VID_FORMATS) == (yolo_dali.IMG_FORMATS, yolo_dali.VID_FORMATS)


@pytest.fixture(scope="module")
def real_letterbox(yolov5):
    return yolov5.module("utils.augmentations").letterbox


@given(sizes, sizes | st.integers(1, 500), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([8, 32]))
def test_letterbox_is_yolov5s(real_letterbox, source_hw, new_shape, auto, stretch, upscale, stride):
    assume(min(source_hw) * (np.array(new_shape) / source_hw).min() > 0.5)  # YOLOv5 crashes on the rest.
    image = np.random.default_rng(0).integers(0, 256, (*source_hw, 3), dtype=np.uint8)
    arguments = (image, new_shape, (1, 2, 3), auto, stretch, upscale, stride)
    actual, expected = yolo_dali.letterbox(*arguments), real_letterbox(*arguments)
    assert_same_bytes(actual[0], expected[0])
    assert actual[1:] == expected[1:]
