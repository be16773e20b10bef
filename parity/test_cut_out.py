"""`Batch.cut_out` equals `cv2.resize` of each box's slice of the original."""

import pickle

import cv2
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages, LoadStreams


def expected(pictures, boxes, index, size_hw):
    slices = (
        pictures[at][max(int(y1), 0) : int(y2), max(int(x1), 0) : int(x2)]
        for at, (x1, y1, x2, y2) in zip(index, boxes, strict=True)
    )
    return np.stack([cv2.resize(part, size_hw[::-1]).transpose(2, 0, 1)[::-1] for part in slices])


def random_boxes(pictures, count, seed=0):
    """Some reach over each edge."""
    random = np.random.default_rng(seed)
    index = random.integers(len(pictures), size=count)
    sizes_xy = np.array([pictures[at].shape[1::-1] for at in index])
    first = random.uniform(-8, sizes_xy - 1)
    return np.hstack([first, first.clip(0) + 1 + random.uniform(0, 1, (count, 2)) ** 2 * sizes_xy]), index


def assert_cuts_exactly(batch, pictures, size_hw=(40, 24), count=60):
    boxes, index = random_boxes(pictures, count)
    cut = batch.cut_out(boxes, index, size_hw)
    assert (cut.device, cut.is_contiguous()) == (batch.images.device, True)
    assert_same_bytes(cut, expected(pictures, boxes, index, size_hw))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Files for every decoder and layout, and their pictures."""
    folder = tmp_path_factory.mktemp("mixed")
    for layout in ("420", "422", "440", "444"):
        corpus.image(folder / f"{layout}.jpg", settings=corpus.sampling(layout))
    corpus.image(folder / "grey.jpg", grey=True)
    corpus.image(folder / "host.png", (61, 200))
    corpus.with_app1(corpus.image(folder / "turned.jpg"), corpus.exif(6))
    corpus.video(folder / "h264.mp4", count=3, matrix=(90, False))
    corpus.video(folder / "mjpeg.avi", count=2, codec="mjpeg", pix_fmt="yuvj422p")
    corpus.video(folder / "mpeg4.mp4", count=2, codec="mpeg4", options={"bf": "2"})
    corpus.video(folder / "ten.mp4", count=2, codec="hevc", pix_fmt="yuv420p10le")
    return folder, [step.im0 for step in reference.steps(folder.iterdir())]


def whole_batch(source, device=None, **settings):
    with LoadImages(source, 64, auto=False, device=device) as loader:
        (batch,) = loader.batches(64, **settings)
    return batch


def test_every_kind_of_picture_in_one_call(mixed, device):
    folder, pictures = mixed
    batch = whole_batch(folder, device)
    assert_cuts_exactly(batch, pictures, count=400)
    assert_cuts_exactly(pickle.loads(pickle.dumps(batch)), pictures)


def test_any_sizes(mixed, card):
    """Among them those that OpenCV treats apart: the same size, and exactly half."""
    folder, pictures = mixed
    batch, side = whole_batch(folder), st.integers(1, 30)

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.tuples(side, side), st.tuples(*[st.sampled_from([0.1, 0.5, 1, 2, 2, 3.3])] * 2), side, side)
    def holds(size_hw, shrinks_yx, left, top):
        height, width = (max(round(side * shrink), 1) for side, shrink in zip(size_hw, shrinks_yx, strict=True))
        boxes, index = [[left, top, left + width, top + height]] * len(batch), range(len(batch))
        assert_same_bytes(batch.cut_out(boxes, index, size_hw), expected(pictures, boxes, index, size_hw))

    holds()


def test_one_launch_for_more_boxes_than_a_grid_has_rows(mixed, card, monkeypatch):
    folder, pictures = mixed
    batch, (boxes, index) = whole_batch(folder), random_boxes(pictures, 100)
    launched, launch = [], card.launch
    monkeypatch.setattr(card, "launch", lambda launches: launched.extend(launches) or launch(launches))
    cut = batch.cut_out(np.tile(boxes, (700, 1)), np.tile(index, 700), 2).cpu().numpy()
    assert len(launched) == 1
    assert np.array_equal(cut, np.tile(expected(pictures, boxes, index, (2, 2)), (700, 1, 1, 1)))


def test_boxes_lie_on_the_whole_picture_of_a_crop(tmp_path, device):
    photo = corpus.image(tmp_path / "a.jpg")
    batch = whole_batch(photo, device, crops=[(0, 0, 40, 40), (50, 30, 131, 97)])
    assert_cuts_exactly(batch, [cv2.imread(str(photo))] * 2)


def test_cameras(tmp_path, device):
    videos = [corpus.video(tmp_path / "a.mp4"), corpus.video(tmp_path / "b.mp4", (208, 160), codec="mpeg4")]
    with LoadStreams(videos, 64, device=device, buffer=True) as loader:
        batches = list(loader.batches())
    assert_cuts_exactly(batches[5], [reference.frames(video)[5] for video in videos])


def test_boxes_as_a_model_gives_them(tmp_path, device):
    photo = corpus.image(tmp_path / "a.jpg")
    batch = whole_batch(photo, device)
    rows = torch.tensor([[10.5, 20.75, 60.25, 70.5, 0.9, 3]], dtype=torch.float16, device=batch.images.device)
    wanted = expected([cv2.imread(str(photo))], [(10, 20, 60, 70)], [0], (16, 16))
    for index in (0, -1, [0], rows[:, 0].long() * 0, rows[:, 0] * 0):
        assert_same_bytes(batch.cut_out(rows.requires_grad_(), index, 16), wanted)
    for nothing in ([], rows[:0]):
        assert batch.cut_out(nothing, 0, (8, 4)).shape == (0, 3, 8, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[0, 0, 9, 9], [5.1, 5, 5.9, 9]], 0, 8), ValueError, r"box 1, \[5.1, 5.0, 5.9, 9.0\], is empty"),
        (([[131, 0, 140, 9]], 0, 8), ValueError, "is empty in a picture that is 131 wide and 97 high"),
        (([[9, 9, 0, 0]], 0, 8), ValueError, "is empty"),
        (([[0, 0, float("nan"), 9]], 0, 8), ValueError, "is empty"),
        (([0, 0, 9, 9], 0, 8), ValueError, r"shape \(K, 4\) or more columns, got \(4,\)"),
        (("boxes", 0, 8), ValueError, "boxes_xyxy must be a tensor"),
        (([[0, 0, 9, 9]], [0, 0], 8), ValueError, "one for each of the 1 boxes"),
        (([[0, 0, 9, 9]], 1, 8), IndexError, "index 1 names none of the batch's 1 images"),
        (([[0, 0, 9, 9]], 0.5, 8), IndexError, "index 0.5"),
        (([[0, 0, 9, 9]], 0, (8, 0)), ValueError, "size_hw must be"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        whole_batch(corpus.image(tmp_path / "a.png"), "cpu").cut_out(*arguments)


def test_it_needs_the_originals(tmp_path):
    with pytest.raises(ValueError, match="originals=False"):
        whole_batch(corpus.image(tmp_path / "a.png"), "cpu", originals=False).cut_out([[0, 0, 9, 9]], 0, 8)
