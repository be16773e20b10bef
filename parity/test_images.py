"""Still images of every kind."""

import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from harness import corpus
from harness.compare import assert_same_bytes
from yolo_dali import IMG_FORMATS, LoadImages

PILLOW_KINDS = {
    "CMYK JPEG": ("i.jpg", "CMYK", {}),
    "RGB JPEG": ("i.jpg", "RGB", {"keep_rgb": True}),
    "progressive JPEG": ("i.jpg", "RGB", {"progressive": True}),
    "PNG named .jpg": ("i.jpg", "RGB", {"format": "PNG"}),
    "alpha PNG": ("i.png", "RGBA", {}),
    "palette PNG": ("i.png", "P", {}),
    "one-bit PNG": ("i.png", "1", {}),
    "alpha TIFF": ("i.tif", "RGBA", {}),
    "palette TIFF": ("i.tif", "P", {}),
    "alpha WebP": ("i.webp", "RGBA", {}),
    "turned PNG": ("i.png", "RGB", {"exif": corpus.exif(6)}),
}


@pytest.mark.parametrize("suffix", IMG_FORMATS)
def test_every_suffix(check, tmp_path, suffix):
    path = tmp_path / f"i.{suffix.upper()}"
    if suffix == "mpo":
        corpus.pillow_image(path, save_all=True, append_images=[Image.new("RGB", (40, 40))])
    else:
        corpus.image(tmp_path / f"made.{'tif' if suffix == 'dng' else suffix}").rename(path)
    check(path, "nvjpeg" if suffix in ("jpg", "jpeg", "mpo") else "opencv")


@pytest.mark.colour
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(check, tmp_path, orientation, order):
    check(corpus.with_app1(corpus.image(tmp_path / "i.jpg"), corpus.exif(orientation, order)), "nvjpeg", img_size=250)


@pytest.mark.colour
@pytest.mark.parametrize(
    "segments",
    [
        [corpus.exif(0)],
        [corpus.exif(9)],
        [corpus.exif(6)[:20]],
        [corpus.exif(6)[:-4]],
        [b"Exif\0\0" + bytes(range(90))],
        [b"http://ns.adobe.com/xap/1.0/\0<x/>", corpus.exif(6)],
        [corpus.exif(3), corpus.exif(6)],
    ],
    ids=["zero", "nine", "cut in the entry", "cut after it", "junk", "after XMP", "twice"],
)
def test_broken_exif(check, tmp_path, segments):
    check(corpus.with_app1(corpus.image(tmp_path / "i.jpg"), *segments), "nvjpeg")


@pytest.mark.parametrize("kind", PILLOW_KINDS)
def test_kinds_that_opencv_decodes(check, tmp_path, kind):
    name, mode, settings = PILLOW_KINDS[kind]
    check(corpus.pillow_image(tmp_path / name, mode, **settings), "opencv")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit(check, tmp_path, suffix):
    cv2.imwrite(str(tmp_path / f"i.{suffix}"), np.random.default_rng(0).integers(0, 65536, (50, 70, 3), np.uint16))
    check(tmp_path / f"i.{suffix}", "opencv")


def test_a_jpeg_named_png(check, tmp_path):
    check(corpus.image(tmp_path / "i.jpg").rename(tmp_path / "i.png"), "nvjpeg")


def test_a_named_jpeg_of_another_suffix(card, tmp_path):
    path = corpus.image(tmp_path / "i.jpg").rename(tmp_path / "i.jfif")
    loader = LoadImages(path)
    ((_, _, original, capture, _),) = loader
    assert_same_bytes(original, cv2.imread(str(path)))
    assert (loader.mode, capture, loader.decoders[str(path)].name) == ("image", None, "nvjpeg")


def os2_bmp(path):
    rows = np.pad(next(corpus.noisy((97, 131))).reshape(97, -1), ((0, 0), (0, 3))).tobytes()
    path.write_bytes(struct.pack("<2sIIIIHHHH", b"BM", 26 + len(rows), 0, 26, 12, 131, 97, 1, 24) + rows)


def webp_with_scaling_hints(path):
    data = bytearray(cv2.imencode(".webp", next(corpus.noisy((97, 131))), [cv2.IMWRITE_WEBP_QUALITY, 80])[1])
    data[27] |= 0xC0
    data[29] |= 0xC0
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("write", "name"), [(os2_bmp, "i.bmp"), (os2_bmp, "i.jpg"), (webp_with_scaling_hints, "i.webp")]
)
def test_a_small_image_whose_header_is_easily_misread_as_huge(check, tmp_path, write, name):
    write(tmp_path / name)
    check(tmp_path / name, "opencv")


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["bare", "with an end marker"])
def test_a_cut_off_jpeg(check, tmp_path, ending):
    path = corpus.image(tmp_path / "i.jpg", (300, 400))
    path.write_bytes(path.read_bytes()[:20_000] + ending)
    check(path, "opencv")


def test_many_images_of_many_kinds_stay_in_order(check, tmp_path):
    paths = [
        corpus.image(
            tmp_path / f"{index:03}.{'png' if index % 29 == 0 else 'jpg'}",
            (40 + index, 200 - index),
            [cv2.IMWRITE_JPEG_PROGRESSIVE, 1] if index % 29 == 7 else [],
            seed=index,
        )
        for index in range(120)
    ]
    check(paths, img_size=96)
    check(paths, img_size=96, memory_budget=1, output="torch")
