"""SEI messages after which FFmpeg shows other pixels than it has decoded, and those that change nothing."""

import av
import pytest

from harness import corpus, reference
from harness.bitstreams import grain, u, ue, with_message
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages, LoadStreams

# So that a timing message can say how the picture is to be shown.
WITH_STRUCTURE = {"h264": {"x264-params": "pic-struct=1"}, "hevc": {"x265-params": "pic-struct=0:bframes=0"}}


def text(data):
    return "".join(u(byte, 8) for byte in data)


@pytest.mark.parametrize("first", [0, 45])
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_film_grain(check, tmp_path, codec, first):
    plain, path = with_message(tmp_path, codec, 19, grain(codec), first)
    assert (reference.frames(plain)[-1] != reference.frames(path)[-1]).mean() > 0.3
    assert "film grain" in check(path, "ffmpeg", img_size=64).decoders[str(path)].reason


@pytest.mark.parametrize(
    ("codec", "kind", "bits", "first", "reason"),
    [
        ("hevc", 4, text(b"\xb5\x58\x90\0\1\0"), 45, "film grain"),
        ("h264", 4, text(b"\xb4\0\x50\0\1"), 45, "LCEVC"),
        ("h264", 5, text(b"u" * 16 + b"x264 - core 33 svn"), 0, "early x264"),
        ("h264", 47, "000" + u(2**14, 16) + ue(1) + "0", 0, "rotation of its own"),
        ("hevc", 47, "010" + u(0, 16) + "1", 45, "rotation of its own"),
        ("h264", 147, u(18, 8), 45, "tags change"),
        ("hevc", 147, u(16, 8), 45, "tags change"),
        ("h264", 1, u(1, 4) + "0", 45, "interlaced"),
        ("h264", 1, u(0, 4) + "1" + u(1, 2) + "0" * 42, 45, "interlaced"),
        ("h264", 1, u(3, 4) + "1" + u(0, 2) + "0" * 42 + "1" + u(1, 2) + "0" * 42, 45, "interlaced"),
        ("hevc", 1, u(1, 4) + "000", 45, "interlaced"),
        ("h264", 19, "1", 0, ""),
        ("h264", 47, "000" + u(0, 16) + ue(1) + "0", 0, ""),
        ("h264", 5, text(b"u" * 16 + b"x264 - core 0000"), 0, ""),
        ("h264", 1, u(5, 4) + "000", 45, ""),
        ("h264", 1, u(3, 4) + "00", 45, ""),
        ("hevc", 1, u(7, 4) + "000", 45, ""),
        ("hevc", 147, u(1, 8), 0, ""),
        ("h264", 45, ue(0) + "0" + u(3, 7) + "0" + u(1, 6) + "0" * 30 + ue(1) + "0", 45, ""),
        ("hevc", 137, text(bytes(range(20, 44))), 45, ""),
        ("h264", 144, text(bytes(range(1, 5))), 45, ""),
    ],
    ids=lambda value: str(value)[:14],
)
def test_each_message_goes_to_the_decoder_that_is_exact_for_it(card, tmp_path, codec, kind, bits, first, reason):
    _, path = with_message(tmp_path, codec, kind, bits, first, WITH_STRUCTURE[codec] if kind == 1 else None)
    loader = LoadImages(path, 64)
    for item, expected in zip(loader, reference.frames_mended(path), strict=True):
        assert_same_bytes(item[2], expected)
    decoder = loader.decoders[str(path)]
    assert (decoder.is_fallback, reason in decoder.reason) == (bool(reason), True), decoder


def test_a_stream_is_not_turned_by_a_message_that_opencv_ignores(card, tmp_path):
    _, path = with_message(tmp_path, "h264", 47, "000" + u(2**14, 16) + ue(1) + "0")
    with LoadStreams(path, 64, buffer=True) as loader:
        assert_same_bytes(next(loader)[2][0], reference.frames(path)[0])


def test_vp8_that_changes_its_range(check, tmp_path):
    def flipped(packets):
        for index, old in enumerate(packets):
            data = bytearray(bytes(old))
            data[10] |= 0x40 * (index == 4)
            old.update(data)
            yield old

    plain = corpus.video(tmp_path / "a.mkv", count=5, codec="vp8", options={"g": "4", "keyint_min": "4"})
    path = corpus.remux(plain, tmp_path / "v.mkv", flipped)
    with av.open(str(path)) as container:
        assert len({frame.color_range for frame in container.decode(video=0)}) == 2
    check(path, "opencv", img_size=64)
