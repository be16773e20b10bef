"""A zeroed or overwritten stretch is reported in every container, and what only looks like one is not."""

import struct

import av
import numpy as np
import pytest

from harness import corpus, reference
from yolo_dali import LoadImages
from yolo_dali.video.file import damage_in

FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
KINDS = [
    ("v.ts", "h264", {}), ("v.m2ts", "mpeg2video", {}), ("v.mkv", "mpeg4", {}), ("v.mkv", "mpeg4", {"live": "1"}),
    ("v.avi", "mpeg4", {}), ("v.flv", "flv", {}), ("v.mpg", "mpeg1video", {}), ("v.vob", "mpeg2video", {}),
    ("v.wmv", "wmv2", {}), ("v.mp4", "h264", {}), ("v.mp4", "hevc", {}), ("v.mp4", "mpeg4", {}), ("v.mp4", "vp9", {}),
    ("v.mov", "mjpeg", {}), ("v.mp4", "h264", FRAGMENTED), ("v.mp4", "mpeg4", {"movflags": "dash+frag_keyframe"}),
]  # fmt: skip


def video(path, codec, muxing=None, count=40, **settings):
    pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    options = {"g": "5", "qmax": "12"}
    return corpus.video(path, (64, 96), count, codec, options=options, pix_fmt=pix_fmt, muxing=muxing, **settings)


def judge(path):
    """A function that tells what is wrong with some bytes, taken for this file's container."""
    with av.open(str(path)) as container:
        name = container.format.name

    def cause(data):
        path.write_bytes(data)
        return damage_in(str(path), name, 1)

    return cause


def replaced(data, start, stretch):
    return data[:start] + stretch + data[start + len(stretch) :]


@pytest.mark.parametrize(("name", "codec", "muxing"), KINDS, ids=str)
def test_a_stretch_shows_and_a_preallocated_tail_does_not(tmp_path, name, codec, muxing):
    sound = corpus.silence(60) if name[2:] in ("ts", "mkv", "mp4", "flv", "avi") else None
    path, rng = video(tmp_path / name, codec, muxing, before=sound), np.random.default_rng(0)
    cause, whole = judge(path), path.read_bytes()
    assert cause(whole) is None
    assert cause(whole + bytes(5000)) is None
    length = len(whole) // 5
    for start in rng.integers(length, 3 * length, 4).tolist():
        for stretch in (bytes(length), b"\xff" * length, rng.bytes(length)):
            assert "damaged" in cause(replaced(whole, start, stretch))
    for start in rng.integers(0, len(whole), 60).tolist():  # Whatever the sizes claim, the walk ends.
        cause(replaced(whole, start, rng.bytes(4)))


@pytest.mark.parametrize(("name", "codec", "muxing"), [*KINDS[:8], KINDS[-2]], ids=str)
def test_joined_recordings(tmp_path, name, codec, muxing):
    path = video(tmp_path / name, codec, muxing, count=13)
    cause, whole = judge(path), path.read_bytes()
    assert cause(whole + whole) is None
    ends_at_zeros = name == "v.mp4"  # FFmpeg reads no further.
    assert bool(cause(whole + bytes(1000) + whole)) == ends_at_zeros


@pytest.mark.parametrize("name", ["v.ts", "v.mkv", "v.avi", "v.vob"])
def test_an_end_that_is_zeroed(tmp_path, name):
    path = video(tmp_path / name, "mpeg2video")
    whole, start = path.read_bytes(), corpus.packet_spans(path)[0][0] + 500
    assert judge(path)(whole[:start].ljust(len(whole), b"\0"))


def test_a_hole_in_the_index_of_an_avi(tmp_path):
    path = video(tmp_path / "v.avi", "mpeg4")
    whole = path.read_bytes()
    assert judge(path)(replaced(whole, whole.index(b"idx1") + 100, bytes(100)))


@pytest.mark.parametrize(("name", "unit"), [("v.ts", 188), ("v.vob", 2048)])
def test_whole_packets_that_are_zeroed(tmp_path, name, unit):
    path = video(tmp_path / name, "mpeg2video")
    cause = judge(path)(replaced(path.read_bytes(), 7 * unit, bytes(3 * unit)))
    assert cause.startswith(f"damaged near byte {7 * unit:,};")


def test_packets_that_a_transport_stream_lost(tmp_path):
    path = video(tmp_path / "v.ts", "mpeg2video")
    whole = path.read_bytes()
    assert judge(path)(whole[: 4 * 188] + whole[6 * 188 :])


@pytest.mark.parametrize(
    ("name", "muxing"),
    [
        ("v.avi", {}),
        ("v.ts", {"muxrate": "2000000"}),
        ("v.mkv", {"reserve_index_space": "4000"}),
        ("v.mpg", {"muxrate": "2000000"}),
    ],
    ids=str,
)
def test_dropped_frames_and_a_muxers_padding(tmp_path, name, muxing):
    path = video(tmp_path / name, "mpeg2video", muxing, count=6, times=[0, 1, 2, 9, 10, 40])
    assert judge(path)(path.read_bytes()) is None


def test_stray_bytes_between_the_chunks_of_an_avi(tmp_path):
    path = video(tmp_path / "v.avi", "mpeg4")
    whole, at = path.read_bytes(), corpus.packet_spans(path)[9][0] - 8
    padded = bytearray(whole[:at] + bytes(500) + whole[at:])
    for size_at in (4, whole.index(b"movi") - 4):
        struct.pack_into("<I", padded, size_at, struct.unpack_from("<I", whole, size_at)[0] + 500)
    assert judge(path)(padded) is None


@pytest.mark.parametrize(("name", "codec"), [("v.ts", "h264"), ("v.mkv", "h264"), ("v.avi", "mpeg4")])
def test_the_loader_lists_it(tmp_path, device, name, codec):
    path = corpus.video(tmp_path / name, count=40, codec=codec, options={"g": "5", "bf": "0"})
    spans = corpus.packet_spans(path)
    start, end = spans[15][0], spans[25][0]
    path.write_bytes(replaced(path.read_bytes(), start - 20, bytes(end - start - 100)))
    loader = LoadImages(path, 64, device=device)
    assert len(list(loader)) == len(reference.frames(path)) < 40
    assert list(loader.damaged) == [str(path)]
