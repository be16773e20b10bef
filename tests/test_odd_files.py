"""Files whose name or nature is unusual, through the loader."""

import os

import numpy as np
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.support import on_card, run_cleanly
from yolo_dali import LoadImages


@pytest.mark.parametrize(
    ("made_as", "name", "codec"),
    [
        ("v.flv", "v.flv", "h264"), ("v.ts", "v.MTS", "h264"), ("v.h264", "v.h264", "h264"),
        ("v.h264", "v.dav", "h264"), ("v.mp4", "no suffix", "h264"), ("v.mjpeg", "v.mjpeg", "mjpeg"),
    ],
)  # fmt: skip
def test_a_named_video_is_read_whatever_its_suffix(tmp_path, device, made_as, name, codec):
    pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    path = corpus.video(tmp_path / made_as, codec=codec, pix_fmt=pix_fmt).rename(tmp_path / name)
    frames = [item[2] for item in LoadImages(path, 64, device=device)]
    assert len(frames) == 8
    assert_same_bytes(np.stack(frames), np.stack(reference.frames(path)))


def test_another_suffix_does_not_change_the_frames_that_yolov5_gives(tmp_path):
    paths = [corpus.video(tmp_path / name) for name in ("a.flv", "b.mp4")]
    (batch,) = LoadImages(paths, 64, vid_stride=3, device="cpu").batches(8)
    assert (batch.paths[0], batch.frame_numbers[:2]) == (str(paths[1]), [2, 5])


def test_log_lines_escape_control_characters(tmp_path, card, caplog):
    corpus.image(tmp_path / "a\x1b[2J.png")
    (tmp_path / "b\nforged.png").touch()
    loader = LoadImages(tmp_path, on_error="skip")
    assert [item[0] for item in loader] == [f"{tmp_path}/a\x1b[2J.png"]
    assert [(record.name, record.message.partition(" is ")[0]) for record in caplog.records] == [
        ("yolo_dali.fallback", f"{tmp_path}/a\\x1b[2J.png"),
        ("yolo_dali", f"{tmp_path}/b\\nforged.png"),
    ]


def test_a_pipe_blocks_nothing(tmp_path, best_card):
    corpus.image(tmp_path / "a.jpg")
    for name in ("x.jpg", "x.png", "x.mp4"):
        os.mkfifo(tmp_path / name)
    code = """
        import sys, yolo_dali
        for device in (None, "cpu"):
            with yolo_dali.LoadImages(sys.argv[1], device=device) as loader:
                next(loader)
            loader = yolo_dali.LoadImages(sys.argv[1], device=device, on_error="skip")
            print(len(list(loader)), *loader.skipped.values(), sep="; ")
    """
    lines = run_cleanly(on_card(code), tmp_path, timeout=100).splitlines()
    assert lines == ["1; it is not a regular file; it is not a regular file"] * 2


def test_a_pipe_with_a_videos_name_is_not_lost_in_silence(tmp_path, caplog):
    corpus.image(tmp_path / "a.jpg")
    os.mkfifo(tmp_path / "x.mp4")
    assert len(LoadImages(tmp_path, device="cpu")) == 1
    assert caplog.messages == [f"Passing over {tmp_path}/x.mp4: not a regular file"]
    with pytest.raises(FileNotFoundError, match=r"x\.mp4 is not a regular file"):
        LoadImages(tmp_path / "x.mp4", device="cpu")
