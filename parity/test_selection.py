"""Spans, crops and shards, alone and together, from files and from memory."""

import itertools
import math
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import corpus, reference
from harness.compare import assert_same_bytes, assert_same_steps
from yolo_dali import LoadImages
from yolo_dali.cli.plain_opencv import Sample
from yolo_dali.decoders.nvdec import Nvdec

SHORT_GOPS = {"g": "10", "sc_threshold": "0"}
OPEN_GOPS = {"x265-params": "keyint=12:min-keyint=12:scenecut=0:open-gop=1"}
ROUTES = ["nvjpeg", "nvjpeg", "opencv", "nvdec", "nvdec", "ffmpeg"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each path, with all its frames."""
    folder = tmp_path_factory.mktemp("selection")
    uneven = list(itertools.accumulate([1, 1, 3, 1, 2] * 8))
    images = [
        corpus.image(folder / "a.jpg", (97, 131)),
        corpus.with_app1(corpus.image(folder / "b.jpg", (120, 90), seed=1), corpus.exif(6)),
        corpus.image(folder / "c.png", (64, 200), seed=2),
    ]
    videos = [
        corpus.video(folder / "d.mp4", count=64, options=SHORT_GOPS),
        corpus.video(folder / "e.mov", count=40, codec="hevc", options=OPEN_GOPS, times=uneven, matrix=(90, False)),
        corpus.video(folder / "f.avi", count=24, codec="mpeg4", rate=15),
    ]
    frames = [[Sample(0, 0.0, cv2.imread(str(path)))] for path in images]
    return dict(zip(images + videos, frames + [list(reference.sampled(path)) for path in videos], strict=True))


@st.composite
def fractions(draw):
    """A box, in sixteenths of a picture."""
    (x1, x2), (y1, y2) = (sorted(draw(st.sets(st.integers(0, 16), min_size=2, max_size=2))) for _ in "xy")
    return x1, y1, x2, y2


def picked(frames, place, sampling, start, end):
    if interval := sampling.get("interval"):
        frames = [next(alike) for _, alike in itertools.groupby(frames, lambda f: (f.seconds + 1e-6) // interval)]
    else:
        frames = frames[(sampling["vid_stride"] - 1) * (place == 3) :: sampling["vid_stride"]]
    return [f for f in frames if place < 3 or (start or 0) <= round(f.seconds, 6) < (math.inf if end is None else end)]


@settings(max_examples=100 if torch.cuda.is_available() else 30, suppress_health_check=list(HealthCheck))
@given(
    sampling=st.sampled_from([{"vid_stride": n} for n in (1, 2, 3, 7, 25)] + [{"interval": 0.25}]),
    span=st.lists(st.sampled_from([0, 0.1, 0.333333, 0.34, 0.7, 1, 1.5, 9]), min_size=2, max_size=2).map(sorted),
    is_open=st.tuples(st.booleans(), st.booleans()),
    boxes=st.none() | st.lists(fractions(), min_size=1, max_size=4),
    letterbox=st.tuples(st.sampled_from([64, (96, 160)]), st.just(32), st.booleans()),
    shards=st.integers(1, 3),
    size=st.integers(1, 9),
    in_memory=st.sets(st.integers(0, 5)),
)
def test_any_combination(files, device, sampling, span, is_open, boxes, letterbox, shards, size, in_memory):
    def crops(size_hw):
        return [[side * size_hw[1 - axis % 2] // 16 for axis, side in enumerate(box)] for box in boxes]

    start, end = (None if flag else value for value, flag in zip(span, is_open, strict=True))
    sources = [path.read_bytes() if place in in_memory else path for place, path in enumerate(files)]
    for shard in range(shards):
        expected = [
            (f"memory-{place}" if place in in_memory else str(path), frame, box)
            for place, (path, frames) in list(enumerate(files.items()))[shard::shards]
            for frame in picked(frames, place, sampling, start, end)
            for box in (crops(frame.image.shape) if boxes else [(0, 0, *frame.image.shape[1::-1])])
        ]
        more = {"start": start, "end": end, "shard_id": shard, "num_shards": shards, "device": device}
        with LoadImages(sources, *letterbox, **sampling, **more) as loader:
            batches = list(loader.batches(size, crops=boxes and crops))
        actual = [(batch, index) for batch in batches for index in range(len(batch))]
        for (batch, index), (name, frame, (x1, y1, x2, y2)) in zip(actual, expected, strict=True):
            assert (batch.paths[index], batch.frame_numbers[index]) == (name, frame.number)
            assert batch.timestamps[index] == round(frame.seconds, 6)
            assert_same_bytes(batch.images[index], reference.boxed(frame.image[y1:y2, x1:x2], *letterbox))
            assert batch.to_source(np.array([-999, -999, 999, 999]), index).tolist() == [x1, y1, x2, y2]
            if index == 0:
                assert_same_bytes(batch.originals[0], frame.image)
        for batch, following in itertools.pairwise(batches):
            assert len(batch) == size or batch.images.shape[1:] != following.images.shape[1:]
        routes = [decoder.name for decoder in loader.decoders.values()]
        assert routes == (["opencv"] * 3 + ["ffmpeg"] * 3 if device else ROUTES)[shard::shards]


def test_a_job_resumes_with_the_same_tuples(files, device):
    video = next(path for path in files if path.suffix == ".mp4")
    full = list(reference.steps([video], 64, vid_stride=3))
    with LoadImages(video, 64, vid_stride=3, device=device) as loader:
        times = [loader.timestamp for _ in loader]
    with LoadImages(video, 64, vid_stride=3, device=device, start=times[7], end=times[15]) as loader:
        assert assert_same_steps(reference.steps_of(loader), full[7:15]) == 8 == loader.total_frames


@pytest.mark.parametrize("name", ["v.mp4", "v.ts"])
def test_a_span_within_a_gop_too_large_to_hold(card, tmp_path, name):
    video = corpus.video(tmp_path / name, count=90, options={"g": "60", "sc_threshold": "0"})
    with LoadImages(video, 64, start=1, end=1.2, memory_budget=2**16, fallback=False) as loader:
        assert_same_bytes(np.stack([item[2] for item in loader]), np.stack(reference.frames(video)[30:36]))


def test_gops_outside_the_span_are_not_decoded(card, tmp_path, monkeypatch, caplog):
    video = corpus.video(tmp_path / "v.mp4", count=200, options=SHORT_GOPS, muxing={"movflags": "faststart"})
    video.write_bytes(video.read_bytes()[:-100])  # Damage that is never reached goes unmentioned.
    assert sum(1 for _ in LoadImages(video, 64, end=0.1)) == 3
    fed, feed = [], Nvdec.feed
    monkeypatch.setattr(Nvdec, "feed", lambda self, packets, *more: fed.extend(packets) or feed(self, packets, *more))
    (batch,) = LoadImages(video, 64, start=3.5, end=4).batches(32)
    assert batch.frame_numbers == list(range(105, 120))
    assert len(fed) <= 20 + 2  # A decoder that starts is given one packet.
    assert not caplog.text


@pytest.mark.parametrize("span", [{"start": -1}, {"end": "3"}, {"start": math.nan}, {"start": 5, "end": 2}])
def test_a_bad_span(files, span):
    with pytest.raises(ValueError, match=r"start|end"):
        LoadImages(list(files), **span)


def test_boxes_of_a_crop_map_to_the_whole_picture(files, yolov5):
    boxes, scale_boxes = torch.rand(50, 4) * 64, yolov5.module("utils.general").scale_boxes
    (batch,) = LoadImages(next(iter(files)), 64, auto=False).batches(
        2, crops=np.array([[0, 0, 9, 9], [31, 7, 130, 50]])
    )
    expected = scale_boxes((64, 64), boxes.clone(), (43, 99)) + torch.tensor([31, 7, 31, 7])
    assert torch.equal(batch.to_source(boxes, 1), expected)


def test_more_crops_than_one_launch_takes(files, device):
    (path, (frame,)), *_ = files.items()
    crops = [(x, x // 2, x + 1 + x % 30, 97) for x in range(100)]
    batch = next(LoadImages(path, 64, auto=False, device=device).batches(100, originals=False, crops=crops))
    expected = [reference.boxed(frame.image[y1:y2, x1:x2], 64, auto=False) for x1, y1, x2, y2 in crops]
    assert_same_bytes(batch.images, np.stack(expected))


@pytest.mark.parametrize(
    ("crops", "message"),
    [
        ([], "got none"),
        ((0, 0, 9, 9), r"must be a list of \(x1, y1, x2, y2\)"),
        ([(0, 0, 9)], "must be a list of"),
        ([(5, 0, 5, 9)], r"\(5, 0, 5, 9\) is empty"),
        ([(0, 0, 0.5, 0.5)], "whole pixels"),
        (itertools.repeat((0, 0, 9, 9)), "1 to 256 crops"),
    ],
)
def test_bad_crops_are_refused_at_once(files, crops, message):
    with pytest.raises(ValueError, match=message):
        LoadImages(list(files)).batches(4, crops=crops)


@pytest.mark.parametrize(
    ("crops", "error", "message"),
    [
        ([(0, 0, 125, 60)], ValueError, r"(?s)reaches outside a picture that is 120 wide and 90 high.*b\.jpg"),
        (lambda size_hw: [(size_hw[0] - 97, 0, 9, 9)], ValueError, r"\(-7, 0, 9, 9\) reaches outside"),
        (lambda size_hw: [(0, 0, 9, 9 // (size_hw[0] - 90))], ZeroDivisionError, r"b\.jpg"),
    ],
)
def test_a_crop_that_fails_on_a_picture_fails_at_its_place(files, device, crops, error, message):
    batches = LoadImages(list(files), device=device).batches(4, crops=crops)
    assert [Path(path).name for path in next(batches).paths] == ["a.jpg"]
    with pytest.raises(error, match=message):
        next(batches)
