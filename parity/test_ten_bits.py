"""HEVC Main10 and VP9 Profile 2. Only here does OpenCV filter chroma, and heed where its samples lie."""

import functools

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import corpus, reference
from harness.compare import assert_same_bytes
from harness.corpus import BT601, BT709, BT2020, FULL, LIMITED
from yolo_dali import LoadImages
from yolo_dali.decoders.probes import conversion_for
from yolo_dali.render.pictures import CENTRED
from yolo_dali.video.tags import ColourTags

pytestmark = pytest.mark.colour

CODECS = ("hevc", "vp9")
SITINGS = ("unspecified", "left", "center", "topleft", "top", "bottomleft", "bottom")
LOSSLESS = {"hevc": {"x265-params": "lossless=1"}, "vp9": {"lossless": "1"}}
ROUTE = "opencv" if reference.IS_OLD else "nvdec"


@pytest.fixture
def check_any_size(check, card):
    """Where the coded picture is padded, old builds never write three rows, so those hold what chance left there."""

    def check_the_written(path, **settings):
        loader = LoadImages(path, **settings)
        for item, frame in zip(loader, reference.frames(path), strict=True):
            assert_same_bytes(item[2][3:-3, 3:-3], frame[3:-3, 3:-3])
        assert "before OpenCV 4.13" in loader.decoders[str(path)].reason

    return check_the_written if ROUTE == "opencv" else functools.partial(check, decoder="nvdec")


def ten_bit_video(path, codec, **settings):
    return corpus.video(path, codec=codec, pix_fmt="yuv420p10le", **settings)


def noise(size_hw, levels):
    frame, rng = av.VideoFrame(*size_hw[::-1], "yuv420p10le"), np.random.default_rng(size_hw)
    for plane in frame.planes:
        plane.update(rng.choice(levels, plane.buffer_size // 2).astype(np.uint16))
    return frame


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    codec=st.sampled_from(CODECS),
    halves=st.tuples(st.integers(72, 130), st.integers(72, 130)),
    matrix=st.sampled_from([2, BT601, BT709, BT2020]),
    siting=st.sampled_from(SITINGS),
    levels=st.sampled_from([range(1024), (0, 1023), range(400, 600)]),
    img_size=st.integers(8, 300),
)
def test_any_samples_size_and_tags(check_any_size, tmp_path, codec, halves, matrix, siting, levels, img_size):
    size_hw, options = (2 * halves[0], 2 * halves[1]), {**LOSSLESS[codec], "chroma_sample_location": siting}
    settings = {"images": [noise(size_hw, levels)], "count": 1, "tags": {"colorspace": matrix, "color_range": LIMITED}}
    path = ten_bit_video(tmp_path / "v.mkv", codec, size_hw=size_hw, options=options, **settings)
    check_any_size(path, img_size=img_size)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("siting", SITINGS)
def test_each_siting_in_mp4(check, tmp_path, codec, siting):
    check(ten_bit_video(tmp_path / "v.mp4", codec, count=2, options={"chroma_sample_location": siting}), ROUTE)


@pytest.mark.parametrize("codec", CODECS)
def test_full_hd_turned(check_any_size, tmp_path, codec):
    check_any_size(ten_bit_video(tmp_path / "v.mp4", codec, size_hw=(1080, 1920), count=3, matrix=(90, False)))


@pytest.mark.parametrize(("codec", "vid_stride"), [("hevc", 1), ("hevc", 7), ("vp9", 3)])
def test_many_gops_among_8_bit_files_of_the_same_size(check, tmp_path, codec, vid_stride):
    paths = [
        corpus.video(tmp_path / f"{index}.mkv", count=40, codec=codec, pix_fmt=pixels, options={"g": "12"})
        for index, pixels in enumerate(["yuv420p", "yuv420p10le"] * 2)
    ]
    loader = check(paths, img_size=64, vid_stride=vid_stride)
    assert [used.name for used in loader.decoders.values()] == ["nvdec", ROUTE] * 2


@pytest.mark.parametrize("codec", CODECS)
def test_12_bits_leave_the_card(check, tmp_path, codec):
    path = corpus.video(tmp_path / "v.mkv", count=2, codec=codec, pix_fmt="yuv420p12le")
    (used,) = check(path, img_size=64).decoders.values()
    assert used.is_fallback
    assert "not 4:2:0 with 8 or 10 bits" in used.reason


@pytest.mark.parametrize(
    "tags",
    [{"color_range": FULL}, {"color_primaries": BT2020}, {"colorspace": 4}, {"colorspace": 7}],
    ids=["full range", "wide gamut", "FCC", "SMPTE 240M"],
)
def test_what_the_probe_decides(check, tmp_path, tags):
    check(ten_bit_video(tmp_path / "v.mkv", "hevc", count=2, tags=tags), img_size=64)


def test_a_pyav_that_loses_the_siting_is_found_out(best_card, monkeypatch):
    monkeypatch.setattr("yolo_dali.video.tags._siting", lambda frame: CENTRED)
    assert not conversion_for(best_card, ColourTags("hevc", "yuv420p10le", BT709, LIMITED, BT709, BT709))


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
def test_sdr_that_kept_the_mastering_display_of_its_hdr_source(check, tmp_path, pix_fmt):
    display = "master-display=G(8500,39850)B(6550,2300)R(35400,14600)WP(15635,16450)L(10000000,50)"
    tags = {"colorspace": BT709, "color_primaries": BT709, "color_trc": BT709, "color_range": LIMITED}
    settings = {"codec": "hevc", "pix_fmt": pix_fmt, "tags": tags, "options": {"x265-params": display}}
    check(corpus.video(tmp_path / "v.mp4", count=2, **settings), img_size=64)


def test_a_change_of_depth_in_mid_file(card, tmp_path):
    parts = [
        corpus.video(tmp_path / "a.ts", codec="hevc"),
        ten_bit_video(tmp_path / "b.ts", "hevc", times=range(8, 16)),
    ]
    (tmp_path / "v.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = [item[2] for item in LoadImages(tmp_path / "v.ts", 64)]
    assert_same_bytes(np.stack(frames), np.stack(reference.frames_mended(tmp_path / "v.ts")))
