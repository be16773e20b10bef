"""Videos that were cut, joined and re-timed. FFmpeg drops or reorders frames in many of them."""

import random

import numpy as np
import pytest
import torch

from harness import corpus, reference, splicing
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages

OPEN_GOPS = "keyint=18:open-gop=1:bframes=4"


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("splices")))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


def assert_sampled_as_the_reference(path, device=None, **sampling):
    """Returns the decoder that finished the file."""
    with LoadImages(path, 64, device=device, **sampling) as loader:
        batches = list(loader.batches(50))
    expected = list(reference.sampled(path, **sampling))
    assert [number for batch in batches for number in batch.frame_numbers] == [frame.number for frame in expected]
    assert [time for batch in batches for time in batch.timestamps] == pytest.approx(
        [frame.seconds for frame in expected], abs=2e-6
    )
    if expected:  # One transfer each: beside other processes, every wait for the card is long.
        originals = torch.stack([original.tensor() for batch in batches for original in batch.originals])
        assert_same_bytes(originals, np.stack([frame.image for frame in expected]), "im0")
        images = torch.cat([batch.images for batch in batches])
        assert_same_bytes(images, np.stack([reference.boxed(frame.image, 64) for frame in expected]), "im")
    return loader.decoders[str(path)]


# By the seed: half are for NVDEC, and the others for FFmpeg without a card, and for FFmpeg and MJPEG with one.
WAYS = [(splicing.STRUCTURES, None), (splicing.OLDER_STRUCTURES, None)] * 2
WAYS += [(splicing.STRUCTURES, None), (splicing.STRUCTURES, "cpu")]


def test_any_cut_join_and_retiming(card, sources, tmp_path, record_property, seed):
    codecs, device = WAYS[seed % len(WAYS)]
    path, story = splicing.random_video(sources, tmp_path, seed, codecs)
    rng = random.Random(-seed)
    samplings = [{"vid_stride": 1}, {"vid_stride": rng.randint(2, 60)}, {"interval": rng.choice([0.1, 0.5, 1, 2.3])}]
    print(story, samplings)
    used, *_ = [assert_sampled_as_the_reference(path, device, **sampling) for sampling in samplings]
    record_property("route", "handed over" if used.from_frame else used.name)


@pytest.mark.parametrize("known", [169, 187], ids=["in TS", "in Matroska"])
def test_mpeg4_whose_b_frames_end_at_a_join(sources, tmp_path, device, known):
    path, story = splicing.random_video(sources, tmp_path, known, splicing.OLDER_STRUCTURES)
    assert story.startswith("mpeg4")
    assert assert_sampled_as_the_reference(path, device, vid_stride=18).name == "opencv"


@pytest.mark.parametrize("vid_stride", [1, 10, 30])
@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_two_cuts_of_open_gops_are_handed_over_before_the_join(
    card, sources, tmp_path, caplog, monkeypatch, suffix, vid_stride
):
    monkeypatch.setattr("yolo_dali.pipeline.videos.MAX_RUN_FRAMES", 16)  # So that a piece ends before the join.
    clip = splicing.source(sources, "hevc", OPEN_GOPS)
    packets = splicing.packets_of(clip)
    keys = [index for index, packet in enumerate(packets) if packet.is_key]
    path = splicing.write(tmp_path / f"v.{suffix}", clip, splicing.joined([packets[keys[1] :], packets[keys[2] :]]))
    used = assert_sampled_as_the_reference(path, vid_stride=vid_stride)
    assert used.name == "opencv"
    assert 0 < used.from_frame < len(packets) - keys[1]
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("codec", splicing.STRUCTURES)
def test_whole_recordings_that_are_joined_stay_on_the_card(card, sources, tmp_path, codec):
    clips = [splicing.source(sources, codec, structure) for structure in splicing.STRUCTURES[codec]]
    path = tmp_path / "v.ts"
    path.write_bytes(b"".join(splicing.write(path, clip, splicing.packets_of(clip)).read_bytes() for clip in clips))
    assert assert_sampled_as_the_reference(path, interval=1).name == "nvdec"


@pytest.mark.parametrize("vid_stride", [1, 30])
def test_one_late_timestamp_moves_no_frame(card, sources, tmp_path, vid_stride):
    clip = splicing.source(sources, "h264", "keyint=24:bframes=0")
    packets = splicing.joined([splicing.packets_of(clip)])
    packets[29] = splicing.replace(packets[29], pts=packets[29].pts + 5400)
    path = splicing.write(tmp_path / "v.mkv", clip, packets)
    assert assert_sampled_as_the_reference(path, vid_stride=vid_stride).name == "nvdec"


@pytest.mark.colour
@pytest.mark.parametrize("b_frames", [0, 3])
@pytest.mark.parametrize("container", ["h264", "hevc", "avi", "asf", "flv"])
def test_interval_where_timestamps_are_missing(tmp_path, device, container, b_frames):
    options = {"bf": str(b_frames), "x265-params": f"bframes={b_frames}"}
    codec = "hevc" if container == "hevc" else "h264"
    made = corpus.video(tmp_path / f"v.{container}", count=120, codec=codec, options=options, rate=25)
    loader = LoadImages(path := made.rename(tmp_path / "v.mp4"), 64, device=device, interval=1)
    (batch,) = loader.batches(32)
    assert (batch.frame_numbers, batch.timestamps) == ([0, 25, 50, 75, 100], [0, 1, 2, 3, 4])
    assert_same_bytes(np.stack(batch.originals), np.stack(reference.frames(path)[::25]))
    assert loader.decoders[str(path)].name == ("ffmpeg" if device else "nvdec")


@pytest.mark.parametrize("wraps_after_seconds", [0.5, 2, 70])
def test_interval_across_the_wrap_of_a_transport_streams_clock(sources, tmp_path, device, wraps_after_seconds):
    clip = splicing.source(sources, "h264", "keyint=20:bframes=3:b-adapt=0")
    slow = [splicing.replace(p, pts=20 * p.pts, dts=20 * p.dts) for p in splicing.joined([splicing.packets_of(clip)])]
    start = splicing.CLOCK_WRAP - int(wraps_after_seconds / splicing.TICK)
    path = splicing.write(tmp_path / "v.ts", clip, splicing.shifted(slow, start))
    (batch,) = LoadImages(path, 64, device=device, interval=20).batches(32)
    assert (batch.frame_numbers, batch.timestamps) == ([*range(0, 140, 25)], [*range(0, 112, 20)])


@pytest.mark.parametrize("video_starts", [-0.6, 0.2])
def test_a_wrapping_clock_with_sound_that_starts_first(check, tmp_path, device, video_starts):
    wrap_seconds = splicing.CLOCK_WRAP * splicing.TICK
    times = [int((wrap_seconds + video_starts) * 25) + number for number in range(60)]
    sound = corpus.silence(100, at_seconds=wrap_seconds - 1)
    path = corpus.video(tmp_path / "v.ts", count=60, rate=25, times=times, before=sound)
    check(path, "nvdec", device=device, img_size=64)
    (batch,) = LoadImages(path, 64, device=device, interval=1).batches(32)
    assert (batch.frame_numbers, batch.timestamps) == ([0, 25, 50], [0, 1, 2])
