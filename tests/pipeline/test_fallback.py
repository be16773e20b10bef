"""Damaged files, and a card that fails."""

import itertools
import re
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
import torch

from harness import corpus, emulator, reference
from harness.compare import assert_same_bytes
from tests.support import our_threads, run_python
from yolo_dali import LoadImages
from yolo_dali.decoders.nvdec import Nvdec
from yolo_dali.device import driver
from yolo_dali.loaders import base
from yolo_dali.pipeline import finish
from yolo_dali.render import renderer
from yolo_dali.runtime.errors import CardFailure

FAST_START = {"movflags": "faststart"}


def originals(loader, path):
    return [item[2] for item in loader if item[0] == str(path)]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "h264"), ("a.mp4", "hevc"), ("a.mkv", "vp9"), ("a.ts", "h264"), ("a.avi", "mpeg4")]
)
def test_a_half_copied_video(tmp_path, device, caplog, name, codec):
    path = corpus.video(tmp_path / name, count=150, codec=codec, options={"g": "30", "bf": "0"}, muxing=FAST_START)
    whole = reference.frames(path)
    offset, size = corpus.packet_spans(path)[100]
    path.write_bytes(path.read_bytes()[: offset + size // 2 | 1])
    corpus.video(tmp_path / "z.mp4")

    items = list(loader := LoadImages(tmp_path, 64, device=device))
    ours = [item[2] for item in items if item[0] == str(path)]
    assert len(ours) == len(reference.frames(path))
    assert_same_bytes(np.stack(ours[:100]), np.stack(whole[:100]))
    assert len(items) == len(ours) + 8
    assert re.search(rf"{name}: .*damaged at frame 10[01]\b", caplog.text)
    assert list(loader.damaged) == [str(path)]
    assert loader.damaged[str(path)] in caplog.text


def test_the_file_goes_on_after_a_broken_packet(tmp_path, device, caplog, check):
    path = corpus.video(tmp_path / "a.mp4", count=200, options={"g": "30"})
    data = bytearray(path.read_bytes())
    struct.pack_into(">I", data, corpus.packet_spans(path)[130][0], 2**30)
    path.write_bytes(data)
    check([path, corpus.video(tmp_path / "z.mp4")], device=device, img_size=64)
    assert re.search(r"a\.mp4: damaged at frame 1[23]\d$", caplog.text, re.MULTILINE)
    assert len(originals(LoadImages(path, 64, device=device), path)) > 190


def test_damage_inside_a_picture_is_left_to_opencv(tmp_path, card, caplog):
    path = corpus.video(tmp_path / "a.mp4", count=200, options={"g": "30", "bf": "0"})
    whole, data = reference.frames(path), bytearray(path.read_bytes())
    offset, size = corpus.packet_spans(path)[120]
    data[offset + size // 2 : offset + size] = b"\xff" * (size - size // 2)
    path.write_bytes(data)
    ours = originals(loader := LoadImages(path, 64), path)
    assert len(ours) == 200
    assert_same_bytes(np.stack(ours[:120] + ours[150:]), np.stack(whole[:120] + whole[150:]))
    assert loader.decoders[str(path)].name == "opencv"
    assert re.search(r"a\.mp4: damaged at or after frame 1[12]\d", caplog.text)


@pytest.mark.parametrize("content", [b"", b"not a video" * 99, None], ids=["empty", "junk", "no index"])
def test_an_unreadable_video_is_named_and_passed(tmp_path, device, caplog, content):
    path = corpus.video(tmp_path / "a.mp4")
    path.write_bytes(path.read_bytes()[:3000] if content is None else content)
    loader = LoadImages([path, corpus.video(tmp_path / "z.mp4")], device=device)
    assert len(list(loader)) == 8
    assert list(loader.skipped) == [str(path)]
    assert "a.mp4 is skipped: it cannot be opened: invalid data" in caplog.text


@pytest.fixture
def one_bad_image(tmp_path):
    for index in range(40):
        corpus.image(tmp_path / f"{index:02}.jpg", seed=index)
    (tmp_path / "25.jpg").write_bytes(b"\xff\xd8\xff junk")
    return tmp_path


def test_an_unreadable_image_raises_at_its_place(one_bad_image, device):
    items = iter(LoadImages(one_bad_image, 64, device=device))
    assert len(list(itertools.islice(items, 25))) == 25
    with pytest.raises(AssertionError, match=r"Image Not Found .*25\.jpg: it is damaged"):
        next(items)
    assert len(list(items)) == 14


def test_batches_deliver_all_that_comes_before_it(one_bad_image, device):
    batches = LoadImages(one_bad_image, 64, device=device).batches(16)
    assert [len(next(batches)), len(next(batches))] == [16, 9]
    with pytest.raises(AssertionError, match=r"25\.jpg"):
        next(batches)


def test_skipping_lists_what_was_skipped(one_bad_image, device, caplog):
    (one_bad_image / "gone.png").symlink_to("nowhere")
    (one_bad_image / "folder.jpg").mkdir()
    loader = LoadImages(one_bad_image, 64, device=device, on_error="skip")
    assert len(list(loader)) == 39
    assert list(loader.skipped.values())[1:] == ["is a directory", "no such file or directory"]
    assert caplog.text.count("is skipped") == 3


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "pfm"])
def test_a_header_that_claims_too_many_pixels(tmp_path, device, suffix):
    path = corpus.image(tmp_path / f"i.{suffix}")
    data = bytearray(path.read_bytes())
    if suffix == "png":
        struct.pack_into(">II", data, 16, 33000, 33000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif suffix == "jpg":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 33000, 33000)
    elif suffix == "bmp":
        struct.pack_into("<ii", data, 18, 33000, -33000)
    path.write_bytes(data.replace(b"131 97", b"33000 33000"))
    with pytest.raises(AssertionError, match="claims more than OpenCV's limit of 1,073,741,824 pixels"):
        next(LoadImages(path, device=device))


@pytest.mark.parametrize("settings", [(), (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)], ids=["baseline", "progressive"])
def test_a_cut_off_jpeg_is_listed_as_damaged(tmp_path, device, settings):
    thumbnail = corpus.image(tmp_path / "whole.jpg", settings=settings).read_bytes()
    data = corpus.with_app1(corpus.image(tmp_path / "cut.jpg", settings=settings), thumbnail).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(data[:-500])
    (tmp_path / "trailer.jpg").write_bytes(data + b"\xff\xda a phone's own notes")
    loader = LoadImages(tmp_path, device=device)
    assert len(list(loader)) == 3
    assert list(loader.damaged) == [str(tmp_path / "cut.jpg")]


def test_an_end_marker_in_a_comment_does_not_hide_a_cut(tmp_path, device):
    path = corpus.image(tmp_path / "cut.jpg", settings=(cv2.IMWRITE_JPEG_PROGRESSIVE, 1))
    head, scan, last = path.read_bytes().rpartition(b"\xff\xda")
    path.write_bytes(head + b"\xff\xfe\0\4\xff\xd9" + scan + last[: len(last) // 2])
    loader = LoadImages(path, device=device)
    assert len(list(loader)) == 1
    assert list(loader.damaged) == [str(path)]


def fail_from_call(monkeypatch, owner, name, first_failure, error=None):
    calls, works = itertools.count(), getattr(owner, name)

    def failing(*arguments, **settings):
        if next(calls) >= first_failure:
            raise error or torch.cuda.OutOfMemoryError("CUDA out of memory")
        return works(*arguments, **settings)

    monkeypatch.setattr(owner, name, failing)


STAGES = {"decoder": (Nvdec, "feed"), "kernel": (renderer, "DrawJob")}


@pytest.mark.parametrize("vid_stride", [1, 7])
@pytest.mark.parametrize("calls", [0, 4])
@pytest.mark.parametrize("stage", STAGES)
def test_ffmpeg_takes_over_at_the_same_frame(long_clip, check, monkeypatch, stage, calls, vid_stride):
    fail_from_call(monkeypatch, *STAGES[stage], calls)
    loader = check([long_clip] * 2, "ffmpeg", img_size=64, vid_stride=vid_stride, memory_budget=2**25)
    assert loader.decoders[str(long_clip)].reason == "the GPU ran out of memory"


def test_no_room_for_the_originals_is_a_fallback_too(long_clip, check, card, monkeypatch):
    def refuse(self, pictures):
        raise CardFailure("no room")

    monkeypatch.setattr(finish.Download, "make_room", refuse)
    assert check(long_clip, "ffmpeg", img_size=64).decoders[str(long_clip)].reason == "no room"


@pytest.mark.parametrize("error", [AttributeError("ours"), RuntimeError("ours"), SystemExit("ours")], ids=repr)
@pytest.mark.parametrize("stage", STAGES)
def test_a_mistake_of_ours_is_raised_after_the_earlier_frames(long_clip, card, tmp_path, monkeypatch, stage, error):
    fail_from_call(monkeypatch, *STAGES[stage], 0, error)
    items = iter(
        LoadImages(
            [corpus.video(tmp_path / "a.gif", codec="gif", pix_fmt="rgb8"), shutil.copy(long_clip, tmp_path)], 64
        )
    )
    assert len(list(itertools.islice(items, 8))) == 8
    with pytest.raises(type(error), match=r"^ours$"):
        next(items)
    assert not our_threads()


@pytest.mark.gpu
def test_a_card_that_really_runs_out_of_memory(long_clip, check):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**23) / torch.cuda.mem_get_info()[1])
    try:
        check(long_clip, "ffmpeg")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_driver_without_video_libraries(long_clip, emulated, check, monkeypatch, caplog):
    emulated.video_driver = driver.video_functions.__wrapped__
    monkeypatch.setattr(driver, "VIDEO_LIBRARY", "libnvcuvid-absent.so.1")
    check(long_clip, "opencv", device="cpu", img_size=64)
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility,video" in caplog.text


@pytest.mark.parametrize(
    ("original", "altered", "reason"),
    [
        (">> 16) + 2) >> 2", ">> 16) + 1) >> 2", "resizes with arithmetic"),
        ("scaled(y, job.luma)", "scaled(y + 4, job.luma)", "converts these colours"),
        ("far_column + 8 - odd", "far_column + 8", "libjpeg gives other pixels"),
    ],
)
def test_arithmetic_that_the_kernel_does_not_reproduce(
    best_card, check, tmp_path, monkeypatch, original, altered, reason
):
    (tmp_path / "other.cu").write_text(emulator.kernel.RENDER.read_text().replace(original, altered))
    other = emulator.EmulatedCard(tmp_path / "other.cu")
    monkeypatch.setattr(base, "card_of", lambda device: other)
    loader = check([corpus.video(tmp_path / "v.mp4"), corpus.image(tmp_path / "i.jpg")], device="cpu")
    assert any(reason in used.reason for used in loader.decoders.values())


def test_500_damaged_files(best_card, device):
    result = run_python("-m", "tests.fuzz", *([device] if device else []), timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert result.stdout.startswith("500 files")
