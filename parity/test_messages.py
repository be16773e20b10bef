"""SEI messages after which FFmpeg shows other pixels than it has decoded, and those that change nothing."""

import av
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.video.test_bitstream import nal, se, u, ue
from yolo_dali import LoadImages, LoadStreams
from yolo_dali.video.tags import padded_packet

# So that a timing message can say how the picture is to be shown.
WITH_STRUCTURE = {"h264": {"x264-params": "pic-struct=1"}, "hevc": {"x265-params": "pic-struct=0:bframes=0"}}


def text(data):
    return "".join(u(byte, 8) for byte in data)


def grain(codec):
    lasts = ue(1) if codec == "h264" else "1"
    return "0" + "00" + "0" + "00" + u(3, 4) + "100" + u(0, 8) + u(0, 3) + u(0, 8) + u(255, 8) + se(100) + lasts


def with_message(folder, codec, kind, bits, first=0, options=None):
    """The message comes before the slices of each picture from the `first` on."""
    bits += "1".ljust(-len(bits) % 8, "0") if len(bits) % 8 else ""
    message = nal([6] if codec == "h264" else [39 << 1, 1], u(kind, 8), u(len(bits) // 8, 8), bits)[3:]

    def is_slice(first_byte):
        return first_byte & 31 <= 5 if codec == "h264" else first_byte >> 1 < 32

    def inserted(packets):
        yield from packets[:first]
        for old in packets[first:]:
            data, at = bytes(old), 0
            while not is_slice(data[at + 4]):
                at += 4 + int.from_bytes(data[at : at + 4])
            new = padded_packet(data[:at] + len(message).to_bytes(4) + message + data[at:])
            new.pts, new.dts, new.time_base, new.is_keyframe = old.pts, old.dts, old.time_base, old.is_keyframe
            yield new

    plain = corpus.video(folder / "plain.mp4", count=50, codec=codec, options={"g": "10", "bf": "0", **(options or {})})
    return plain, corpus.remux(plain, folder / "v.mp4", inserted)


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
