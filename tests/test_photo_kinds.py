"""Photos that FFmpeg takes for videos, and videos that OpenCV takes for photos."""

import io
import struct

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages, LoadStreams
from yolo_dali.sources import content


def box(name, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)


def pictures(count, size_hw=(64, 96)):
    return [Image.fromarray(pixels) for pixels in corpus.noisy(size_hw, count)]


def encoded(kind, first, *others, **settings):
    first.save(
        file := io.BytesIO(), kind, **settings, **({"save_all": True, "append_images": others} if others else {})
    )
    return file.getvalue()


def originals(source):
    with LoadImages(source, 64, device="cpu") as loader:
        return np.stack([item[2] for item in loader]), loader.video_flag


@pytest.fixture(params=[b"heic\0\0\0\0mif1heic", b"mif1\0\0\0\0mif1miaf"], ids=["HEIC", "HEIF"])
def heif(request, tmp_path):
    """A HEIF's brands on a one-frame MP4, which FFmpeg plays as it does a photo's first tile."""
    data = corpus.video(tmp_path / "tile.mp4", count=1).read_bytes()
    length = int.from_bytes(data[:4])
    (path := tmp_path / "photo.heic").write_bytes(box(b"ftyp", request.param.ljust(length - 8, b" ")) + data[length:])
    with av.open(str(path)) as container:
        assert container.streams.video
    return path


def test_a_heif_is_refused_at_its_place_with_the_cause(heif, tmp_path):
    cause = r"it is a photo in the HEI[CF] format, which OpenCV \S+ does not read; convert it"
    photo = corpus.image(tmp_path / "z.jpg")
    for source, name in ((heif, str(heif)), (heif.read_bytes(), "memory-0")):
        with pytest.raises(AssertionError, match=cause):
            list(LoadImages(source, device="cpu"))
        loader = LoadImages([source, photo], device="cpu", on_error="skip")
        assert [item[0] for item in loader] == [str(photo)]
        assert list(loader.skipped) == [name]


def test_a_photo_is_no_stream(heif, tmp_path):
    (listed := tmp_path / "list.streams").write_text(str(heif))
    for sources in (heif, [heif], listed):
        with pytest.raises(ValueError, match=r"photo\.heic is not a video: it is a photo in the HEI"):
            LoadStreams(sources, device="cpu")
    for source in (corpus.image(tmp_path / "a.jpg"), "http://127.0.0.1:1/a.heic"):
        with pytest.raises(ValueError, match="it is a photo; give the file to LoadImages"):
            LoadStreams(source, device="cpu")
    with pytest.raises(TypeError, match="LoadImages reads bytes"):
        LoadStreams(heif.read_bytes(), device="cpu")


def test_an_avif_is_an_image_wherever_opencv_reads_it(tmp_path):
    (path := tmp_path / "a.avif").write_bytes(encoded("AVIF", *pictures(1)))
    for source in (path, path.read_bytes()):
        if (expected := cv2.imread(str(path))) is None:
            with pytest.raises(AssertionError, match="a photo in the AVIF format"):
                originals(source)
        else:
            frames, video_flag = originals(source)
            assert video_flag == [False]
            assert_same_bytes(frames, expected[None])


@pytest.mark.parametrize(
    ("suffix", "make"),
    [
        ("mjpeg", lambda frames: b"".join(encoded("JPEG", frame) for frame in frames)),
        ("mjpeg", lambda frames: b"".join(encoded("JPEG", frame, progressive=True) + bytes(7) for frame in frames)),
        ("mjpg", lambda frames: b"".join(
            b"--b\r\nContent-Type: image/jpeg\r\n\r\n" + encoded("JPEG", frame) + b"\r\n" for frame in frames
        ) + b"--b\r\n"),
        ("apng", lambda frames: encoded("PNG", *frames)),
    ],
    ids=["mjpeg", "padded", "multipart", "apng"],
)  # fmt: skip
@pytest.mark.parametrize("count", [2, 5])
def test_an_animation_gives_all_its_frames_however_it_comes(tmp_path, suffix, make, count):
    data = make(pictures(count))
    for name in (f"a.{suffix}", "nameless"):
        (tmp_path / name).write_bytes(data)
    expected = np.stack(reference.frames(tmp_path / f"a.{suffix}"))
    assert len(expected) == count
    for source in (tmp_path / f"a.{suffix}", tmp_path / "nameless", data):
        assert_same_bytes(originals(source)[0], expected)


@pytest.mark.parametrize("step_bytes", [2, 64, 2**18])
def test_the_second_frame_is_found_at_any_offset(monkeypatch, step_bytes):
    monkeypatch.setattr(content, "SEARCH_STEP_BYTES", step_bytes)
    frame = encoded("JPEG", *pictures(1, (16, 16)))
    assert all(content.is_animated(frame + bytes(padding) + frame) for padding in range(66))
    assert not any(content.is_animated((frame * 2)[:length]) for length in range(0, len(frame) + 20, 3))


def test_a_photo_with_further_pictures_stays_one_image(tmp_path, monkeypatch):
    monkeypatch.setattr("yolo_dali.sources.content.AsFile", None)  # A JPEG is judged without a file or a library.
    first, second = pictures(2)
    whole, same_size, small = (encoded("JPEG", picture) for picture in (first, second, second.reduce(2)))
    thumbnail = b"\xff\xe1" + struct.pack(">H", len(same_size) + 2) + same_size
    for data in (
        whole,
        encoded("MPO", first, second),
        whole[:2] + thumbnail + whole[2:],
        whole + small,
        whole + b"DualShot_1" + same_size,
        whole + corpus.video(tmp_path / "motion.mp4", count=2).read_bytes(),
        encoded("JPEG", first, xmp=b"<x xmlns='http://ns.google.com/photos/1.0/container/'/>") + same_size,
    ):
        frames, video_flag = originals(data)
        assert video_flag == [False]
        assert_same_bytes(frames, cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[None])


@pytest.mark.parametrize("kind", ["WEBP", "TIFF"])
def test_what_yolov5_reads_as_one_image_is_one_as_bytes_too(tmp_path, kind):
    (path := tmp_path / f"a.{kind.lower()}").write_bytes(encoded(kind, *pictures(3)))
    assert LoadImages(path.read_bytes()).video_flag == LoadImages(path).video_flag == [False]


def test_a_generator_may_reuse_its_array():
    def frames(array):
        for value in range(3):
            array[:] = value
            yield array

    assert originals(frames(np.empty((8, 8, 3), np.uint8)))[0][:, 0, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("low", "high", "is_flat"), [(7800, 9000, True), (0, 65535, False), (500, 503, False)])
def test_a_thermal_picture_gets_a_warning(check, tmp_path, device, caplog, suffix, low, high, is_flat):
    cv2.imwrite(
        str(path := tmp_path / f"a.{suffix}"), np.random.default_rng(0).integers(low, high, (60, 80), np.uint16)
    )
    assert check(path, device=device).damaged == {}
    assert ("its 16-bit values shrink to at most 32 grey levels" in caplog.text) == is_flat


def test_a_float_tiff_names_its_cause(tmp_path):
    cv2.imwrite(str(path := tmp_path / "a.tif"), np.random.default_rng(0).random((60, 80), np.float32))
    with pytest.raises(AssertionError, match="its samples are float32"):
        list(LoadImages(path))
