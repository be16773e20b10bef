"""Video that FFmpeg decodes for us, beside a card and without one."""

import numpy as np
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import FallbackError, LoadImages
from yolo_dali.decoders.ffmpeg import FfmpegSession

B_FRAMES = {"bf": "2", "g": "15"}
DISPLAY = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
FORMATS = {
    "mpeg1.mpg": {"codec": "mpeg1video"},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": B_FRAMES},
    "mpeg4.avi": {"codec": "mpeg4", "options": B_FRAMES},
    "mpeg4.mp4": {"codec": "mpeg4", "options": B_FRAMES},
    "turned.mp4": {"codec": "mpeg4", "matrix": (90, False)},
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
    "444.avi": {"codec": "mjpeg", "pix_fmt": "yuvj444p"},
    "tiny.mp4": {"size_hw": (8, 16)},
}
# As the ffmpeg command and cameras tag them. swscale heeds the siting wherever it has to interpolate chroma.
SWEEP = {
    "10-bit 4:2:2.mp4": {"pix_fmt": "yuv422p10le"},
    "4:2:2.mkv": {"pix_fmt": "yuv422p"},
    "4:4:4.mp4": {"pix_fmt": "yuv444p"},
    "mastered.mp4": {"pix_fmt": "yuv422p10le", "options": {"x264-params": f"mastering-display={DISPLAY}"}},
    "odd height.mov": {"codec": "mpeg4", "size_hw": (41, 64)},
    "odd width.mkv": {"codec": "vp9", "size_hw": (40, 65)},
    "odd sizes.mpg": {"codec": "mpeg2video", "size_hw": (41, 65)},
    "narrow.mp4": {"size_hw": (8, 12)},  # PyAV 19.1's swscale has other arithmetic below 16 columns.
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
    "plain.mp4": {},
}


@pytest.mark.colour
@pytest.mark.parametrize("name", FORMATS)
def test_formats(check, tmp_path, device, name):
    path = corpus.video(tmp_path / name, count=40, **FORMATS[name])
    (used,) = check(path, device=device, img_size=64).decoders.values()
    assert used.name == ("opencv" if name == "prores.mov" and reference.IS_OLD else "ffmpeg")  # They ignore its siting.


@pytest.mark.colour
@pytest.mark.parametrize("siting", ["left", "topleft", "center", "bottom"])
@pytest.mark.parametrize("name", SWEEP)
def test_formats_with_the_tags_of_real_files(check, tmp_path, name, siting):
    settings = {"size_hw": (48, 64), **SWEEP[name]}
    options = settings.pop("options", {}) | {"chroma_sample_location": siting}
    tags = {"colorspace": corpus.BT709, "color_primaries": 1, "color_trc": 1, "color_range": corpus.LIMITED}
    check(corpus.video(tmp_path / name, count=2, options=options, tags=tags, **settings), device="cpu", img_size=64)


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return corpus.video(tmp_path_factory.mktemp("long") / "v.mp4", (64, 96), 600, "mpeg4", options={"g": "12"})


@pytest.mark.parametrize(
    ("sampling", "wanted"), [({"vid_stride": 150}, slice(149, None, 150)), ({"start": 15, "end": 16}, slice(450, 480))]
)
def test_gops_without_a_wanted_frame_are_not_decoded(long_clip, device, monkeypatch, sampling, wanted):
    fed, feed = [], FfmpegSession.feed
    monkeypatch.setattr(FfmpegSession, "feed", lambda self, run, *a, **k: fed.extend(run) or feed(self, run, *a, **k))
    frames = [item[2] for item in LoadImages(long_clip, 64, device=device, **sampling)]
    assert_same_bytes(np.stack(frames), np.stack(reference.frames(long_clip)[wanted]))
    assert 0 < len(fed) < 150


def test_a_kept_part_of_a_large_frame_outlasts_the_reuse_of_memory(tmp_path):
    path, kept = corpus.video(tmp_path / "large.mp4", (720, 1280), 90), []
    for number, (_, _, frame, _, _) in enumerate(LoadImages(path, 64, device="cpu", memory_budget=2**27)):
        if number % 4:
            frame[:] = 0
        else:
            kept.append(frame[100:, 100:])
    assert_same_bytes(np.stack(kept), np.stack(reference.frames(path)[::4])[:, 100:, 100:])


def test_it_counts_as_a_fallback(long_clip, card):
    with pytest.raises(FallbackError, match="mpeg4"):
        list(LoadImages(long_clip, 64, fallback=False))
