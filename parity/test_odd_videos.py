"""Videos as they turn up in real folders."""

import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from harness.corpus import BT601, BT709, BT2020, INTERLACED, LIMITED
from yolo_dali import VID_FORMATS, LoadImages

CODEC_OF_SUFFIX = {"asf": "wmv2", "wmv": "wmv2", "gif": "gif", "mpeg": "mpeg1video", "mpg": "mpeg2video"}
WIDE = {"colorspace": BT2020, "color_primaries": BT2020, "color_range": LIMITED}
ODDITIES = {
    "variable rate": ("nvdec", {"times": [0, 1, 2, 9, 10, 30, 31, 33]}),
    "late start": ("nvdec", {"times": list(range(300, 308))}),
    "audio first": ("nvdec", {"before": corpus.silence(47)}),
    "cover art": ("nvdec", {"before": corpus.cover_art}),
    "a smaller video first": ("nvdec", {"before": corpus.other_video_first}),
    "non-square pixels": ("nvdec", {"tags": {"sample_aspect_ratio": Fraction(4, 3)}}),
    "cropped below and right": ("nvdec", {"options": {"x264-params": "crop-rect=0,0,22,18"}}),
    "cropped above and left": (None, {"options": {"x264-params": "crop-rect=64,4,0,0"}}),
    "fragmented": ("nvdec", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
    "a single frame": ("nvdec", {"count": 1}),
    "several slices": ("nvdec", {"options": {"slices": "4"}}),
    "lossless": ("ffmpeg", {"options": {"qp": "0"}}),
    "10-bit H.264": ("ffmpeg", {"pix_fmt": "yuv420p10le"}),
    "4:2:2": ("ffmpeg", {"pix_fmt": "yuv422p"}),
    "4:4:4": ("ffmpeg", {"pix_fmt": "yuv444p"}),
    "odd height": ("cpu", {"codec": "vp9", "size_hw": (161, 208)}),
    "odd width": ("cpu", {"codec": "vp9", "size_hw": (160, 209)}),
}


@pytest.mark.parametrize("suffix", VID_FORMATS)
def test_every_suffix(check, tmp_path, suffix):
    codec = CODEC_OF_SUFFIX.get(suffix, "h264")
    settings = {"options": {"bf": "0"}, "pix_fmt": "rgb8" if codec == "gif" else "yuv420p"}
    decoder = {"h264": "nvdec", "gif": "opencv"}.get(codec, "ffmpeg")
    check(corpus.video(tmp_path / f"v.{suffix}", codec=codec, **settings), decoder)


def test_webm_when_it_is_named(card, tmp_path):
    path = corpus.video(tmp_path / "v.webm", codec="vp9")
    for item, expected in zip(LoadImages(path, fallback=False), reference.frames(path), strict=True):
        assert_same_bytes(item[2], expected)


@pytest.mark.parametrize("oddity", ODDITIES)
def test_oddities(check, tmp_path, oddity):
    decoder, settings = ODDITIES[oddity]
    check(corpus.video(tmp_path / "v.mp4", **settings), decoder, img_size=250)


@pytest.mark.colour
@pytest.mark.parametrize("transfer", [1, 16, 18], ids=["wide gamut", "PQ", "HLG"])
def test_8_bit_hdr_which_some_builds_tone_map(check, tmp_path, transfer):
    check(corpus.video(tmp_path / "v.mp4", count=2, tags={**WIDE, "color_trc": transfer}), img_size=64)


def test_a_frame_count_that_is_missing(check, tmp_path, caplog):
    loader = check(corpus.video(tmp_path / "v.mkv", muxing={"live": "1"}), "nvdec")
    assert loader.frames != loader.frame == 8
    assert not caplog.records


def test_a_frame_count_that_is_too_low(check, tmp_path):
    path = corpus.video(tmp_path / "v.avi", options={"bf": "0"})
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 3)
    path.write_bytes(data)
    loader = check(path, "nvdec")
    assert (loader.frames, loader.frame) == (3, 8)


@pytest.mark.parametrize("codec", ["h264", "mpeg4"])
def test_an_avi_with_dropped_frames(check, tmp_path, codec, caplog):
    path = corpus.video(tmp_path / "v.avi", codec=codec, options={"bf": "0"}, times=[0, 1, 2, 6, 7, 11, 12, 13])
    loader = check(path, "nvdec" if codec == "h264" else "ffmpeg")
    assert (loader.frames, loader.frame) == (14, 8)
    assert "damaged" not in caplog.text


@pytest.mark.colour
@pytest.mark.parametrize("first_count", [5, 70])
@pytest.mark.parametrize(
    ("second", "decoder"),
    [
        ({"size_hw": (200, 300)}, "opencv"),
        ({"tags": {"colorspace": BT709, "color_range": LIMITED}}, None),
        ({"pix_fmt": "yuv444p"}, "opencv"),
        ({"options": {"refs": "6", "bf": "0"}}, "nvdec"),
    ],
    ids=["size", "colour", "chroma", "encoder settings"],
)
def test_a_change_in_mid_file(check, tmp_path, first_count, second, decoder):
    shared = {"tags": {"colorspace": BT601, "color_range": LIMITED}, "options": {"g": "20"}}
    parts = [
        corpus.video(tmp_path / "a.ts", count=first_count, **shared),
        corpus.video(tmp_path / "b.ts", **{**shared, **second}, muxing={"mpegts_flags": "initial_discontinuity"}),
    ]
    (tmp_path / "v.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    if "pix_fmt" in second and reference.IS_OLD:
        frames = [item[2] for item in LoadImages(tmp_path / "v.ts", 64, device="cpu")]
        assert_same_bytes(np.stack(frames), np.stack(reference.frames_mended(tmp_path / "v.ts")))
    else:
        check(tmp_path / "v.ts", decoder, img_size=64)


@pytest.mark.parametrize("memory_budget", [None, 1])
@pytest.mark.parametrize("first_count", [1, 3, 30])
def test_an_mp4_that_changes_size_while_ffmpeg_probes_it(check, tmp_path, first_count, memory_budget):
    first = corpus.video(tmp_path / "a.ts", count=first_count)
    second = corpus.video(tmp_path / "b.ts", (96, 128), 30, times=range(40, 70))
    (tmp_path / "v.ts").write_bytes(first.read_bytes() + second.read_bytes())
    check(corpus.remux(tmp_path / "v.ts", tmp_path / "v.mp4"), "opencv", img_size=64, memory_budget=memory_budget)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize(("claimed_hw", "decoder"), [((480, 640), "nvdec"), ((0, 0), "nvdec"), ((156, 204), None)])
def test_an_mp4_whose_header_has_another_size(check, tmp_path, codec, claimed_hw, decoder):
    path = corpus.video(tmp_path / "v.mp4", (160, 208), codec=codec)
    data = bytearray(path.read_bytes())
    struct.pack_into(">HH", data, data.index(struct.pack(">HH", 208, 160), data.rindex(b"stsd")), *claimed_hw[::-1])
    path.write_bytes(data)
    check(path, decoder, img_size=64)


@pytest.mark.colour
@pytest.mark.parametrize("picking", [{}, {"vid_stride": 3}, {"start": 0.3}], ids=str)
@pytest.mark.parametrize("kinds", ["i", "pi", "ipi"])
@pytest.mark.parametrize("codec", ["h264", "mpeg2video"])
def test_interlaced_frames_are_right_on_every_opencv(device, tmp_path, codec, kinds, picking):
    parts = [
        corpus.video(
            tmp_path / "part.ts", count=12, codec=codec, options={"bf": "0"}, times=range(12 * seed, 99), seed=seed,
            tags=INTERLACED if kind == "i" else {},
        ).read_bytes()
        for seed, kind in enumerate(kinds)
    ]  # fmt: skip
    (path := tmp_path / "v.ts").write_bytes(b"".join(parts))
    expected = reference.frames_mended(path)
    assert len({frame.tobytes() for frame in expected}) == 12 * len(kinds)
    (batch,) = LoadImages(path, 64, device=device, **picking).batches(99)
    assert batch.frame_numbers[-1] == len(expected) - 1
    for number, original in zip(batch.frame_numbers, batch.originals, strict=True):
        assert_same_bytes(original, expected[number])


@pytest.mark.colour
def test_interlaced_video_is_turned_as_progressive_video_is(tmp_path):
    plain, fields = (
        corpus.video(tmp_path / f"{len(tags)}.mp4", count=2, tags=tags, matrix=(90, False)) for tags in ({}, INTERLACED)
    )
    for item, expected in zip(LoadImages(fields, device="cpu"), reference.frames(plain), strict=True):
        assert abs(item[2].astype(int) - expected).mean() < 12  # Two lossy encodings of one picture.


@pytest.mark.colour
def test_av1_is_read_even_where_opencv_cannot(device, tmp_path):
    images = list(corpus.noisy(corpus.SIZE_HW, 3))
    # As root, SVT-AV1 leaves its caller with real-time priority, which would starve every other test.
    with ThreadPoolExecutor(1) as thread:
        path = thread.submit(corpus.video, tmp_path / "v.mp4", codec="av1", images=images).result()
    expected = reference.frames(path)
    if not expected:  # The standard fixes the planes, so OpenCV is shown them in a codec that it has.
        with av.open(str(path)) as old, av.open(str(copy := tmp_path / "v.mkv"), "w") as new:
            stream = new.add_stream("ffv1", 30, height=corpus.SIZE_HW[0], width=corpus.SIZE_HW[1])
            new.mux([packet for frame in [*old.decode(video=0), None] for packet in stream.encode(frame)])
        expected = reference.frames(copy)
    for item, frame in zip(loader := LoadImages(path, device=device), expected, strict=True):
        assert_same_bytes(item[2], frame)
    assert loader.decoders[str(path)].name == "ffmpeg"
