"""JPEG on the card: what cameras and programs write, and what has to be left to OpenCV."""

import re
import struct

import av
import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import corpus, jpegs, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages

kinds = st.builds(
    jpegs.Kind,
    size_hw=st.tuples(*[st.integers(1, 20) | st.integers(1, 400)] * 2),
    layout=st.sampled_from(jpegs.LAYOUTS),
    content=st.sampled_from(list(jpegs.CONTENTS)),
    quality=st.integers(1, 100),
    restart_mcus=st.just(0) | st.integers(1, 9) | st.integers(1, 3000),
    has_own_tables=st.booleans(),
)


def written(path, data):
    path.write_bytes(data)
    return path


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(kinds=st.lists(kinds, min_size=1, max_size=14))
def test_any_mix_in_one_batch(check, tmp_path, kinds, monkeypatch):
    monkeypatch.setattr("yolo_dali.pipeline.images.CARD_THREADS", 1)
    paths = [written(tmp_path / f"{index:02}.jpg", kind.encoded()) for index, kind in enumerate(kinds)]
    check(paths, "nvjpeg", img_size=64)


@pytest.mark.parametrize("size_hw", [(1080, 1920), (641, 333), (9, 1201), (17, 4), (5, 5)], ids=str)
@pytest.mark.parametrize("layout", jpegs.LAYOUTS)
def test_layouts(check, tmp_path, layout, size_hw):
    check(written(tmp_path / "i.jpg", jpegs.Kind(size_hw, layout).encoded()), "nvjpeg")


@pytest.mark.parametrize(("layout", "has_own_tables"), [("420", False), ("444", False), ("420", True), ("grey", True)])
def test_a_large_white_picture(check, tmp_path, layout, has_own_tables):
    kind = jpegs.Kind((3000, 4000), layout, "white", has_own_tables=has_own_tables)
    check(written(tmp_path / "i.jpg", kind.encoded()), "nvjpeg")


@pytest.mark.parametrize("layout", ["420", "422", "444"])
def test_ffmpegs_sampling_factors(check, tmp_path, layout):
    """It writes 4:2:2 and 4:4:4 with two rows of blocks in every component."""
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.height, encoder.width, encoder.pix_fmt = 97, 131, f"yuvj{layout}p"
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(next(corpus.noisy((97, 131))), format="bgr24"))
    check(written(tmp_path / "i.jpg", bytes(packet)), "nvjpeg")


def test_16_bit_quantisers(check, tmp_path):
    path = corpus.pillow_image(tmp_path / "i.jpg", qtables=[list(range(9, 9 + 64 * 6, 6))] * 2)
    assert b"\xff\xdb\x00\x83\x10" in path.read_bytes()
    check(path, "nvjpeg")


def changed(marker, offset, new):
    """Overwrites some of the first such segment, counting from after its length."""

    def change(data):
        at = data.index(bytes([0xFF, marker])) + 4 + offset
        return data[:at] + new + data[at + len(new) :]

    return change


def in_scan(pattern, new, count=0):
    def change(data):
        start = data.index(b"\xff\xda")
        return data[:start] + re.sub(pattern, new, data[start:], count=count, flags=re.DOTALL)

    return change


ODDITIES = {
    "fill bytes in the scan": in_scan(rb"\xff[\xd0-\xd9]", b"\xff\xff\\g<0>"),
    "fill bytes in the headers": lambda data: re.sub(rb"\xff[\xdb\xda]", b"\xff\\g<0>", data),
    "data after the end": lambda data: data + bytes(range(256)) * 9 + data,
    "Samsung's scan header": changed(0xDA, 7, bytes(3)),
    "an extended frame": lambda data: data.replace(b"\xff\xc0", b"\xff\xc1", 1),
    "a long comment": lambda data: data[:2] + (b"\xff\xfe\xff\xff" + b"\xff\xd9." * 21844 + b".") * 3 + data[2:],
    "Adobe's YCbCr": lambda data: data[:2] + b"\xff\xee\0\x0eAdobe\0d\0\0\0\0\1" + data[20:],
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_oddities(check, tmp_path, oddity):
    plain = jpegs.Kind(restart_mcus=5).encoded()
    odd = ODDITIES[oddity](plain)
    assert odd != plain
    check(written(tmp_path / "i.jpg", odd), "nvjpeg")


def test_grey_with_sampling_factors(check, tmp_path):
    check(written(tmp_path / "i.jpg", changed(0xC0, 7, b"\x22")(jpegs.Kind(layout="grey").encoded())), "nvjpeg")


REFUSALS = {
    "cut off": (lambda data: data[:-900], "is cut off"),
    "without its end marker": (lambda data: data[:-2], "is cut off"),
    "a few bytes short": (lambda data: data[:-9] + data[-2:], "compressed data is damaged"),
    "a few bytes over": (lambda data: data[:-2] + b"\1\1" + data[-2:], "compressed data is damaged"),
    "a lost restart marker": (in_scan(rb"\xff\xd3", b"", 1), "marker out of place"),
    "without Huffman tables": (lambda data: data.replace(b"\xff\xc4", b"\xff\xfe"), "leaves out a table"),
    "junk between headers": (lambda data: data.replace(b"\xff\xc0", b"junk\xff\xc0", 1), "headers are damaged"),
    "huge quantisers": (changed(0xDB, 1, b"\xff" * 64), "libjpeg's variants may disagree"),
    "4:1:1": (lambda data: jpegs.Kind(layout="411").encoded(), "is not grey, or YCbCr"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals_give_their_reason_and_spare_their_neighbours(check, tmp_path, case, monkeypatch):
    monkeypatch.setattr("yolo_dali.pipeline.images.CARD_THREADS", 1)
    (change, reason), plain = REFUSALS[case], jpegs.Kind(restart_mcus=5).encoded()
    paths = [written(tmp_path / f"{index}.jpg", change(plain) if index == 2 else plain) for index in range(5)]
    decoders = list(check(paths).decoders.values())
    assert [used.name for used in decoders] == ["nvjpeg", "nvjpeg", "opencv", "nvjpeg", "nvjpeg"]
    assert reason in decoders[2].reason


def test_the_work_in_sequence_is_bounded(check, tmp_path):
    """Where all components share their tables, nothing in the codes tells a thread which one it is in."""
    grey = jpegs.Kind((1000, 3000), "grey", "noise").encoded()
    frame, scan = grey.index(b"\xff\xc0"), grey.index(b"\xff\xda")
    three = b"\xff\xc0\0\x11\x08" + struct.pack(">HH", 1000, 1000) + b"\3\1\x11\0\2\x11\0\3\x11\0"
    headers = grey[:frame] + three + grey[frame + 13 : scan] + b"\xff\xda\0\x0c\3\1\0\2\0\3\0\0\x3f\0"
    path = written(tmp_path / "i.jpg", headers + grey[scan + 10 :])
    (used,) = check(path, "opencv").decoders.values()
    assert "can only be decoded in sequence" in used.reason


def test_a_file_larger_than_the_staging_buffer(check, tmp_path, monkeypatch):
    monkeypatch.setattr("yolo_dali.pipeline.images.STAGING_BYTES", 40_000)
    monkeypatch.setattr("yolo_dali.pipeline.images.CARD_THREADS", 1)
    check([corpus.image(tmp_path / f"{n}.jpg", (400, 400) if n == 2 else (20, 20)) for n in range(5)], "nvjpeg")


def test_batches_name_each_image_of_a_run(card, tmp_path):
    paths = [str(corpus.image(tmp_path / f"{n:02}.jpg", (40, 60 + n // 30), seed=n)) for n in range(60)]
    loader, done = LoadImages(tmp_path, 64), 0
    for batch in loader.batches(7):
        assert batch.paths == paths[done : (done := done + len(batch))]
        assert (loader.count, list(loader.decoders), set(batch.frame_numbers)) == (done, paths[:done], {0})
        for path, image, original in zip(batch.paths, batch.images, batch.originals, strict=True):
            assert_same_bytes(np.asarray(original), cv2.imread(path))
            assert_same_bytes(image, reference.boxed(cv2.imread(path), 64))
    assert done == 60
