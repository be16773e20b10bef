"""Ordinary videos: shapes, codecs, colours, rotation and the loader's arguments."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import corpus
from harness.corpus import BT601, BT709, BT2020, FULL, LIMITED

SHAPES_HW = {
    "landscape": (480, 854),
    "full-hd": (1080, 1920),
    "portrait": (722, 406),
    "square": (700, 700),
    "ultra-wide": (150, 1400),
    "upscaled": (146, 202),
    "odd-padding": (426, 638),
}
CARD_CODECS = {"h264": "mp4", "hevc": "mp4", "vp8": "mkv", "vp9": "mkv"}


@pytest.mark.parametrize("codec", CARD_CODECS)
@pytest.mark.parametrize("shape", SHAPES_HW)
def test_shapes(check, tmp_path, shape, codec):
    check(corpus.video(tmp_path / f"v.{CARD_CODECS[codec]}", SHAPES_HW[shape], 4, codec), "nvdec")


@pytest.mark.colour
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(half_height=st.integers(8, 200), half_width=st.integers(24, 200), img_size=st.integers(8, 400))
def test_any_even_size(check, tmp_path, half_height, half_width, img_size):
    check(corpus.video(tmp_path / "v.mp4", (2 * half_height, 2 * half_width), 2), "nvdec", img_size=img_size)


def test_a_size_that_nvdec_refuses(check, tmp_path):
    (decoder,) = check(corpus.video(tmp_path / "v.mp4", (24, 40)), "ffmpeg").decoders.values()
    assert "NVDEC takes h264 only from" in decoder.reason


@pytest.mark.parametrize("codec", ["mpeg4", "mpeg2video"])
def test_codecs_that_nvdec_would_change(check, tmp_path, codec):
    path = corpus.video(tmp_path / "v.avi", codec=codec)
    (decoder,) = check(path, "ffmpeg").decoders.values()
    assert codec in decoder.reason


@pytest.mark.colour
@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9"])
@pytest.mark.parametrize("span", [LIMITED, FULL], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", [2, BT601, BT709, BT2020], ids=["untagged", "bt601", "bt709", "bt2020"])
def test_colour_tags(check, tmp_path, codec, span, matrix):
    tags = {"colorspace": matrix, "color_range": span}
    check(corpus.video(tmp_path / f"v.{CARD_CODECS[codec]}", count=2, codec=codec, tags=tags), "nvdec")


@pytest.mark.colour
@pytest.mark.parametrize("kind", [1, 5, 6], ids=["hd", "pal", "ntsc"])
def test_tags_as_cameras_write_them(check, tmp_path, kind):
    tags = {"colorspace": kind, "color_primaries": kind, "color_trc": kind, "color_range": LIMITED}
    check(corpus.video(tmp_path / "v.mov", count=2, tags=tags), "nvdec")


@pytest.mark.colour
@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("in_stream", [{}, {"colorspace": BT601, "color_range": LIMITED}], ids=["none", "bt601"])
@pytest.mark.parametrize("full_flag", [0, 128], ids=["limited", "full"])
def test_a_container_that_contradicts_its_stream(check, tmp_path, codec, in_stream, full_flag):
    path = corpus.video(tmp_path / "v.mp4", count=2, codec=codec, tags=in_stream, muxing={"movflags": "write_colr"})
    head, atom, tail = path.read_bytes().partition(b"colrnclx")
    assert atom
    path.write_bytes(head + atom + bytes([0, 1, 0, 1, 0, 1, full_flag]) + tail[7:])
    check(path)


@pytest.mark.colour
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 45])
def test_rotation(check, tmp_path, degrees, mirrored):
    check(corpus.video(tmp_path / "v.mp4", count=2, matrix=(degrees, mirrored)), "nvdec", img_size=250)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every file has another size, aspect ratio and decoder."""
    root = tmp_path_factory.mktemp("folder")
    return [
        corpus.video(root / "b.mp4", (180, 322), 11, options={"bf": "3", "b_strategy": "0"}),
        corpus.video(root / "c.mkv", (300, 150), 10, "hevc"),
        corpus.video(root / "d.avi", (90, 90), 9, "mpeg4"),
        corpus.video(root / "E.mkv", (130, 500), 7, "vp9"),
        corpus.image(root / "a.jpg", (427, 640)),
        corpus.image(root / "z.png", (100, 200)),
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"img_size": 250},
        {"img_size": [192, 320], "stride": 64},
        {"img_size": [320, 192], "auto": False},
        {"img_size": 97, "stride": 7},
        {"vid_stride": 2},
        {"vid_stride": 3},
        {"vid_stride": 10},
    ],
    ids=str,
)
def test_arguments_on_a_mixed_folder(check, folder, device, arguments):
    decoders = [used.name for used in check(folder, device=device, **arguments).decoders.values()]
    assert decoders[2:] == (["ffmpeg"] * 4 if device else ["nvdec", "nvdec", "nvdec", "ffmpeg"])


def test_torch_output(check, folder, device):
    check(folder, device=device, output="torch", img_size=250)
