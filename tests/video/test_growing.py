"""Recordings that are still being written."""

import itertools
import os

import numpy as np
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages
from yolo_dali.video.capture import VARIABLE

KINDS = {
    "v.ts": {"options": {"g": "25", "bf": "3"}},
    "v.mkv": {"options": {"g": "25", "bf": "3"}, "muxing": {"live": "1"}},
    "v.mp4": {"options": {"g": "10"}, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "v.avi": {"codec": "mpeg4"},
}


def recording(path):
    """Its frames, and a function that writes it up to the middle of some frame's packet, or to its end."""
    whole = corpus.video(path.with_stem("whole"), count=200, **KINDS[path.name])
    data, spans = whole.read_bytes(), corpus.packet_spans(whole)

    def write_up_to(frame=None):
        with open(path, "ab") as file:
            file.write(data[file.tell() : frame and spans[frame][0] + spans[frame][1] // 2])

    return reference.frames(whole), write_up_to


@pytest.mark.parametrize("by_opencv", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_slow_caller_gets_every_frame(tmp_path, device, monkeypatch, name, by_opencv):
    expected, write_up_to = recording(path := tmp_path / name)
    write_up_to(84)
    after = corpus.video(tmp_path / "w.mp4", count=3)
    monkeypatch.setenv(VARIABLE, "probesize;5000000" * by_opencv)
    items = iter(loader := LoadImages([path, after], 64, device=device))
    frames = [item[2] for item in itertools.islice(items, 40)]
    write_up_to(150)
    frames += [item[2] for item in itertools.islice(items, 70)]
    write_up_to()
    frames += [item[2] for item in itertools.islice(items, 90)]
    assert_same_bytes(np.stack(frames), np.stack(expected))
    assert loader.frame == 200
    assert [item[0] for item in items] == [str(after)] * 3
    assert loader.damaged == {}
    if name != "v.avi" and not (by_opencv or device):
        assert loader.decoders[str(path)].name == "nvdec"


def test_a_file_that_grows_after_its_last_frame_was_taken(tmp_path, device):
    whole = corpus.video(tmp_path / "whole.ts", count=60, options={"g": "25", "bf": "0"})
    data, cut = whole.read_bytes(), corpus.packet_spans(whole)[30][0]
    (path := tmp_path / "v.ts").write_bytes(data[:cut])
    batches = LoadImages(path, 64, device=device, vid_stride=2).batches(5)
    numbers = [number for batch in itertools.islice(batches, 3) for number in batch.frame_numbers]
    with open(path, "ab") as file:
        file.write(data[cut:])
    assert numbers + [number for batch in batches for number in batch.frame_numbers] == [*range(1, 60, 2)]


def test_b_frames_that_came_too_late_are_reported(tmp_path, device):
    whole = corpus.video(tmp_path / "whole.ts", count=30, options={"bf": "3", "b_strategy": "0"})
    data, cut = whole.read_bytes(), corpus.packet_spans(whole)[10][0]
    (path := tmp_path / "v.ts").write_bytes(data[:cut])
    items = iter(loader := LoadImages(path, 64, device=device))
    assert len(list(itertools.islice(items, 10))) == 10
    path.write_bytes(data)
    assert len(list(items)) == 20
    assert "not yet written" in loader.damaged[str(path)]


def test_a_recording_that_is_finished_while_earlier_files_are_read(tmp_path, device):
    data = corpus.video(tmp_path / "a.mp4", count=20).read_bytes()
    (path := tmp_path / "b.mp4").write_bytes(data[:3000])  # Its index comes last.
    items = iter(loader := LoadImages(tmp_path, 64, device=device))
    assert len(list(itertools.islice(items, 10))) == 10
    path.write_bytes(data)
    assert [item[4].split()[2] for item in items][10:] == [f"({frame}/20)" for frame in range(1, 21)]
    assert loader.skipped == loader.damaged == {}


@pytest.mark.parametrize("age_seconds", [0, 10**6])
@pytest.mark.parametrize("name", KINDS)
def test_one_that_stays_cut_off_is_reported(tmp_path, check, device, monkeypatch, name, age_seconds):
    monkeypatch.setenv("OPENCV_FFMPEG_THREADS", "1")  # How FFmpeg fills the half frame depends on its threads.
    recording(path := tmp_path / name)[1](84)
    os.utime(path, (path.stat().st_mtime - age_seconds,) * 2)
    assert list(check(path, device=device, img_size=64).damaged) == [str(path)]


def test_ffmpeg_on_several_threads_never_hands_out_the_half_frame(tmp_path, check, monkeypatch):
    """Its threads race to mark the frame as damaged, so one pass proves little."""
    monkeypatch.setenv("OPENCV_FFMPEG_THREADS", "1")
    recording(path := tmp_path / "v.ts")[1](84)
    os.utime(path, (0, 0))
    for _ in range(10):
        assert check(path, device="cpu", img_size=64).decoders[str(path)].name == "opencv"
