"""The check of a JPEG's compressed data, against libjpeg's own complaints."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity import corpus
from yolo_dali.errors import NotExact
from yolo_dali.image import jpeg
from yolo_dali.image.scan_check import are_sound


def encoded(image, *settings):
    return cv2.imencode(".jpg", image, list(settings))[1].tobytes()


def is_sound(card, file):
    try:
        with card.working():
            return are_sound(card, [jpeg.parse(file).scan])[0]
    except NotExact:
        return False


@given(
    size_hw=st.tuples(st.integers(8, 300), st.integers(8, 300)),
    chroma=st.sampled_from(["420", "422", "444"]),
    quality=st.integers(1, 100),
    restarts=st.sampled_from([0, 1, 3, 50]),
    own_tables=st.integers(0, 1),
)
def test_whole_files_are_sound(best_card, size_hw, chroma, quality, restarts, own_tables):
    settings = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_RST_INTERVAL, restarts]
    settings += [cv2.IMWRITE_JPEG_OPTIMIZE, own_tables, *corpus.sampling(chroma)]
    assert is_sound(best_card, encoded(next(corpus.noisy(size_hw)), *settings))


@pytest.mark.parametrize("tail", [b"", b"\xff", bytes(range(256)) * 9], ids=["none", "0xFF", "junk"])
def test_the_end_marker_ends_the_walk(best_card, tail):
    whole = encoded(next(corpus.noisy((120, 160))))
    assert is_sound(best_card, whole + tail)
    assert not is_sound(best_card, whole[:-2] + tail)


def test_a_flat_picture_is_sound(best_card):
    assert is_sound(best_card, encoded(np.full((1080, 1920, 3), 255, np.uint8)))


@pytest.mark.parametrize("restarts", [0, 4])
def test_whatever_libjpeg_complains_of_is_unsound(best_card, capfd, restarts):
    whole = encoded(next(corpus.noisy((120, 160))), cv2.IMWRITE_JPEG_RST_INTERVAL, restarts)
    scan, rng, complaints = jpeg.parse(whole).scan, np.random.default_rng(0), 0
    for _ in range(300):
        file = np.frombuffer(whole, np.uint8).copy()
        file[rng.integers(scan.start, len(whole) - 2)] ^= rng.integers(1, 256, dtype=np.uint8)
        cv2.imdecode(file, cv2.IMREAD_COLOR)
        if "Corrupt JPEG" in capfd.readouterr().err:
            complaints += 1
            assert not is_sound(best_card, file.tobytes())
    assert complaints > 30


@pytest.mark.parametrize("missing_bytes", [1, 2, 40, 3000])
def test_a_scan_that_ends_early_is_unsound(best_card, missing_bytes):
    whole = encoded(next(corpus.noisy((120, 160))))
    assert not is_sound(best_card, whole[: -2 - missing_bytes] + whole[-2:])
