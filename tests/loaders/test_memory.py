"""Sources that are not files."""

import gc
import io
import itertools
import os
import pickle
import socket
import threading

import cv2
import numpy as np
import psutil
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages, release

VIDEOS = {"mp4": "h264", "mkv": "vp9", "ts": "hevc", "avi": "mpeg4", "flv": "h264", "h264": "h264", "wmv": "wmv2"}


def outcome(source, **settings):
    with LoadImages(source, 64, **settings) as loader:
        steps = [(s.im.tobytes(), s.im0.tobytes(), s.capture, loader.timestamp) for s in reference.steps_of(loader)]
    return steps, list(loader.decoders.values()), list(loader.skipped.values())


@pytest.mark.parametrize("suffix", [*VIDEOS, "gif", "jpg", "png", "bmp", "webp", "tif"])
def test_bytes_give_what_their_file_gives(tmp_path, card, suffix):
    path = tmp_path / f"a.{suffix}"
    if suffix == "gif":
        corpus.video(path, codec="gif", pix_fmt="rgb8")
    else:
        corpus.video(path, codec=VIDEOS[suffix]) if suffix in VIDEOS else corpus.image(path)
    expected = outcome(path)
    assert expected[0]
    assert outcome(path.read_bytes()) == expected


@pytest.mark.parametrize("name", ["a.jpg", "a.ts"])
def test_cut_off_bytes_give_what_their_file_gives(tmp_path, card, name, caplog):
    path = corpus.image(tmp_path / name) if name == "a.jpg" else corpus.video(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-1001])
    os.utime(path, (0, 0))  # A recent file may yet grow, which bytes cannot.
    assert outcome(path.read_bytes(), on_error="skip") == outcome(path, on_error="skip")
    assert "/dev/fd" not in caplog.text


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_mixed_list_keeps_its_order(tmp_path, device, output):
    video, photo = corpus.video(tmp_path / "z.mp4", count=2), corpus.image(tmp_path / "y.jpg")
    frames, pixels, data = reference.frames(video), cv2.imread(str(photo)), photo.read_bytes()
    array, encoded = pixels[::-1, ::2].copy(), np.frombuffer(data, np.uint8)
    with video.open("rb") as file:
        items = [
            file,
            array,
            pixels[:, ::-1],
            video,
            bytearray(data),
            photo,
            io.BytesIO(data),
            memoryview(data),
            encoded,
        ]
        loader = LoadImages(items, 64, device=device, output=output)
    expected = [*frames, array.copy(), pixels[:, ::-1], *frames, *[pixels] * 5]
    array[:] = 0
    names = [str(item) if item is video or item is photo else f"memory-{place}" for place, item in enumerate(items)]
    assert loader.files == names
    for twin in (loader, loader, pickle.loads(pickle.dumps(loader))):
        for (path, im, im0, _, label), picture in zip(twin, expected, strict=True):
            assert_same_bytes(im0, picture)
            assert_same_bytes(im, reference.boxed(picture, 64))
            assert label.startswith("video" if path in (names[0], names[3]) else "image")
            np.asarray(im0)[:] = 0
    routes = ["nvdec", "array", "array", "nvdec"] + ["nvjpeg"] * 5
    assert [loader.decoders[name].name for name in names] == (
        ["ffmpeg", "opencv", "opencv", "ffmpeg"] + ["opencv"] * 5 if device else routes
    )


def test_cap_seeks_in_memory(tmp_path, card):
    video, photo = corpus.video(tmp_path / "v.mp4"), corpus.image(tmp_path / "p.jpg")
    with LoadImages([video.read_bytes(), photo.read_bytes()], 64) as loader:
        next(loader)[3].set(cv2.CAP_PROP_POS_FRAMES, 6)
        rest = [item[2] for item in iter(loader.__next__, None)]
    for actual, expected in zip(rest, [*reference.frames(video)[6:], cv2.imread(str(photo))], strict=True):
        assert_same_bytes(actual, expected)


def test_many_items_hold_few_descriptors(tmp_path, card):
    items = [corpus.video(tmp_path / "v.mp4", count=1).read_bytes(), corpus.image(tmp_path / "p.png").read_bytes()]
    list(LoadImages(items, 64).batches(4))
    gc.collect()
    release()  # Each decoder that stays warm holds some of the driver's.
    before = psutil.Process().num_fds()
    with LoadImages(items * 150, 64) as loader:
        assert psutil.Process().num_fds() <= before
        assert max(psutil.Process().num_fds() for _ in loader.batches(1)) < before + 150
    release()
    assert psutil.Process().num_fds() <= before


def test_a_playlist_opens_nothing(tmp_path, device):
    video = corpus.video(tmp_path / "v.ts")
    with video.open("rb") as held, socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/v.ts"
        playlists = [
            f"ffconcat version 1.0\nfile {held.fileno()}\n",
            *(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n" for name in (video, address)),
            "v=0\nc=IN IP4 127.0.0.1\nm=video 5004 RTP/AVP 96\na=rtpmap:96 H264/90000\n",
            str(video),
        ]
        loader = LoadImages([text.encode() for text in playlists], device=device, on_error="skip")
        assert list(loader) == []
        with pytest.raises(BlockingIOError):
            server.accept()
    assert list(loader.skipped.values()) == ["it is neither an image nor a self-contained video"] * 5


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (b"SECRET" * 10**6, AssertionError, "memory-0: it is neither"),
        (b"\xff\xd8\xffSECRET", AssertionError, "memory-0: it is damaged"),
        (io.BytesIO(), AssertionError, "it is empty; a file object is read from its current position"),
        (io.StringIO("SECRET"), TypeError, "open it with the mode 'rb'"),
        ("SECRET" * 10**6, FileNotFoundError, "give a file's content as bytes"),
        ([[b"SECRET"]], TypeError, "got list"),
        (np.zeros((4, 4, 3)), ValueError, r"got float64 of shape \(4, 4, 3\)"),
        (np.zeros((4, 4), np.uint8), ValueError, r"\(H, W, 3\)"),
        (np.zeros((0, 4, 3), np.uint8), ValueError, r"\(H, W, 3\)"),
        (np.broadcast_to(np.uint8(0), (33_000, 33_000, 3)), ValueError, "the limit is"),
    ],
    ids=itertools.count(),
)
def test_errors_never_quote_the_data(source, error, message, card):
    with pytest.raises(error, match=message) as raised:
        list(LoadImages(source))
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_lone_image_needs_no_thread(suffix, tmp_path, device, monkeypatch):
    photo = corpus.image(tmp_path / f"photo.{suffix}", (90, 130))
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread.name} was started"))
    ((_, im, im0, _, _),) = LoadImages(photo.read_bytes(), 64, device=device)
    (expected,) = reference.steps([photo], 64)
    assert_same_bytes(im, expected.im)
    assert_same_bytes(im0, expected.im0)
