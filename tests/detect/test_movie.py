import errno
import io
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import pytest

from harness.stamps import read_stamps, stamped
from harness.yolov5_oracle import REPOSITORY
from yolo_dali.cli.samples import scene
from yolo_dali.encode.encoder import DEFAULT_CODEC, OPTIONS, require_encoder
from yolo_dali.encode.movie import Movie, _File

SIZE_HW = (96, 128)
ORANGE = (30, 120, 230)
CODECS = [DEFAULT_CODEC, "libx265", "mpeg4", "libvpx-vp9"]
CAMERA = """
import sys
from pathlib import Path
import numpy as np
from yolo_dali.encode.movie import Movie
movie = Movie(Path(sys.argv[1]), "libx264", 0.1, is_live=True)
for number in range(55):
    movie.write(movie.stretch([number / 10], [np.full((96, 128, 3), (30, 120, 230), np.uint8)])())
print("written", flush=True)
sys.stdin.read()
"""


def footage(count):
    return list(stamped(scene(SIZE_HW, count)))


def flat(size_hw, colour=ORANGE):
    return np.full((*size_hw, 3), colour, np.uint8)


def save(path, pictures, seconds=None, codec=DEFAULT_CODEC, period=0.1, is_live=False, length=7):
    seconds = seconds or [number * period for number in range(len(pictures))]
    movie = Movie(path, codec, period, is_live)
    with ThreadPoolExecutor(4) as pool:
        stretches = [slice(start, start + length) for start in range(0, len(pictures), length)]
        try:
            for work in [pool.submit(movie.stretch(seconds[part], iter(pictures[part]))) for part in stretches]:
                movie.write(work.result())
        finally:
            movie.close()
    movie.close()
    return path


def save_until_killed(path):
    """5.5 seconds of orange from a camera."""
    command = [sys.executable, "-c", CAMERA, path]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"written\n"
        child.kill()
    assert child.returncode == -signal.SIGKILL
    return path


def played(path):
    """The pictures, their times, and the duration."""
    with path.open("rb") as file, av.open(file) as container:
        stream = container.streams.video[0]
        frames = list(container.decode(stream))
        pictures = [frame.to_ndarray(format="bgr24") for frame in frames]
        return pictures, [frame.time for frame in frames], float(stream.duration * stream.time_base)


def stamps(pictures):
    return read_stamps(np.stack(pictures)[:, SIZE_HW[0] // 2, :, 1])


def read_with_opencv(path):
    capture = cv2.VideoCapture(str(path))
    while (result := capture.read())[0]:
        yield result[1]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("seconds", "period"),
    [
        ([7 + number / 6 for number in range(20)], 1 / 6),
        ([number * 500 / 105611 for number in range(20)], 500 / 105611),
        (np.random.default_rng(0).uniform(0.01, 0.4, 20).cumsum().tolist(), 0.04),
        ([3.0], 0.5),
    ],
    ids=["stride", "phone", "variable", "single"],
)
def test_frames_keep_their_order_and_times(tmp_path, codec, seconds, period):
    pictures, times, duration = played(save(tmp_path / "v.mp4", footage(len(seconds)), seconds, codec, period))
    assert stamps(pictures) == list(range(len(seconds)))
    assert times == pytest.approx([second - seconds[0] for second in seconds], abs=1e-5)
    assert duration == pytest.approx(times[-1] + period, abs=1e-3)


@pytest.mark.parametrize("codec", CODECS)
def test_a_cameras_repeats_outages_and_reset_clock(tmp_path, codec):
    seconds = [1.8e9 + second for second in (0, 0.1, 0.1, 0.09, 0.3, 200_000, 200_000.1, 50, 50.2)]
    path = save(tmp_path / "v.mp4", footage(9), seconds, codec, is_live=True, length=1)
    pictures, times, duration = played(path)
    assert stamps(pictures) == list(range(9))
    assert times == pytest.approx([0, 0.1, 0.101, 0.102, 0.3, 200_000, 200_000.1, 200_000.2, 200_000.4], abs=1e-4)
    assert duration == pytest.approx(200_000.5, abs=1e-3)


def test_an_unknown_period_is_the_average_one(tmp_path):
    assert played(save(tmp_path / "v.mp4", footage(3), [0, 0.1, 0.4], period=0))[2] == pytest.approx(0.6)


@pytest.mark.parametrize("length", [1, 7])
def test_a_finished_file_has_a_count_and_a_rate_and_seeks(tmp_path, length):
    capture = cv2.VideoCapture(str(save(tmp_path / "v.mp4", footage(40), length=length)))
    assert (capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)) == (40, 10)
    capture.set(cv2.CAP_PROP_POS_FRAMES, 31)
    assert stamps([capture.read()[1]]) == [31]
    with av.open(tmp_path / "v.mp4") as container:
        assert container.streams.video[0].frames == 40


@pytest.mark.parametrize("codec", [*CODECS, "mjpeg", "libx264rgb"])
def test_colours_are_tagged(tmp_path, codec):
    path = save(tmp_path / "v.mp4", [flat((720, 1280))], codec=codec)
    assert np.abs(played(path)[0][0].astype(int) - ORANGE).max() <= 4
    assert np.abs(next(read_with_opencv(path)).astype(int) - ORANGE).max() <= 4
    if codec in CODECS:
        with av.open(path) as container:
            context = container.streams.video[0].codec_context
            assert (context.colorspace, context.color_range) == (6, 1)


@pytest.mark.parametrize(("size_hw", "padded_hw"), [((1, 1), (2, 2)), ((33, 47), (34, 48)), ((32, 47), (32, 48))])
def test_odd_sizes_lose_no_pixels(tmp_path, size_hw, padded_hw):
    picture = flat(size_hw, 0)
    picture[-1] = picture[:, -1] = 255
    (back,) = played(save(tmp_path / "v.mp4", [picture]))[0]
    assert back.shape[:2] == padded_hw
    assert np.array_equal(back[: size_hw[0], : size_hw[1]] > 127, picture > 127)


@pytest.mark.parametrize("is_live", [False, True])
def test_a_new_size_is_fitted_into_the_first(tmp_path, is_live):
    pictures = [flat(SIZE_HW), flat((300, 200)), flat((1, 999))]
    _, fitted, _ = played(save(tmp_path / "v.mp4", pictures, is_live=is_live, length=1))[0]
    assert fitted.shape[:2] == SIZE_HW
    assert np.abs(fitted[:, 36:92].astype(int) - ORANGE).max() <= 8
    assert fitted[:, :28].max() <= 8


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.mp4"), "%d.mp4", "pipe:1.mp4"])
def test_odd_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    save((tmp_path / name).relative_to(tmp_path), footage(2))
    assert os.listdir() == [name]
    with av.open(str((tmp_path / name).rename("plain.mp4"))) as container:
        assert container.streams.video[0].frames == 2


def test_nothing_written_leaves_no_file(tmp_path):
    movie = Movie(tmp_path / "v.mp4", "mpeg4", 0.1, is_live=False)
    movie.write(movie.stretch([], [])())
    movie.stretch([0], footage(1))()
    movie.close()
    assert not list(tmp_path.iterdir())


def test_stretches_of_a_file_are_encoded_side_by_side(tmp_path):
    together = threading.Barrier(3, timeout=60)

    def meeting(pictures):
        yield pictures[0]
        together.wait()
        yield pictures[1]

    movie, pictures = Movie(tmp_path / "v.mp4", DEFAULT_CODEC, 1, is_live=False), footage(6)
    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(lambda work: work(), [movie.stretch([n, n + 1], meeting(pictures[n:])) for n in (0, 2, 4)])
        )
    while results:
        movie.write(results.pop(0))
    movie.close()
    assert stamps(played(movie.path)[0]) == list(range(6))


@pytest.mark.parametrize("codec", [DEFAULT_CODEC, "libx265"])
@pytest.mark.parametrize("drawn", [0, 2])
def test_a_failed_stretch_holds_up_no_other(tmp_path, codec, drawn):
    def failing():
        yield from pictures[4 : 4 + drawn]
        raise RuntimeError("no picture")

    movie, pictures = Movie(tmp_path / "v.mp4", codec, 1, is_live=False), footage(12)
    with ThreadPoolExecutor(3) as pool:
        parts = {0: pictures[:4], 4: failing(), 8: pictures[8:]}
        good, bad, later = [pool.submit(movie.stretch(range(at, at + 4), part)) for at, part in parts.items()]
        later.result(timeout=60)
    assert str(bad.exception()) == "no picture"
    movie.write(good.result())
    movie.close()
    back, times, _ = played(movie.path)
    assert times[:4] == [0, 1, 2, 3]
    assert stamps(back) == times


def test_a_killed_camera_loses_at_most_a_second(tmp_path):
    path = save_until_killed(tmp_path / "v.mp4")
    assert played(path)[1] == pytest.approx([number / 10 for number in range(50)])
    assert len(list(read_with_opencv(path))) == 50


def test_a_frame_that_is_encoded_during_a_write(tmp_path, monkeypatch):
    movie, pictures, write = Movie(tmp_path / "v.mp4", DEFAULT_CODEC, 0.1, is_live=True), footage(2), _File.write

    def overtaken(file, packet):
        monkeypatch.undo()
        movie.stretch([0.1], pictures[1:])()
        write(file, packet)

    monkeypatch.setattr(_File, "write", overtaken)
    movie.write(movie.stretch([0], pictures[:1])())
    movie.close()
    with av.open(movie.path) as container:
        assert [frame.time for frame in container.decode(video=0)] == [0, 0.1]


def test_an_unwritable_path_is_named(tmp_path):
    (tmp_path / "v.mp4").mkdir()
    with pytest.raises(IsADirectoryError, match=r"/v\.mp4"):
        save(tmp_path / "v.mp4", footage(2))


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("stop", ["midway", "in the index"])
def test_a_full_disk_is_named_and_the_rest_plays(tmp_path, monkeypatch, capfd, is_live, stop):
    pictures = footage(65)
    whole_bytes = save(tmp_path / "whole.mp4", pictures, is_live=is_live).stat().st_size
    room = whole_bytes // 2 if stop == "midway" else whole_bytes - 50

    class SmallDisk(io.FileIO):
        def write(self, data):
            if self.tell() >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[: room - self.tell()])

    path = tmp_path / "v.mp4"
    with monkeypatch.context() as patch:
        patch.setattr(type(path), "open", lambda self, mode, buffering: SmallDisk(self, mode))
        with pytest.raises(OSError, match="No space left") as caught:
            save(path, pictures, is_live=is_live)
    assert caught.value.filename == str(path)
    kept = stamps(played(path)[0])
    assert kept == list(range(len(kept)))
    assert len(kept) in ((20, 30) if stop == "midway" else (60,))
    assert not capfd.readouterr().err


def test_smaller_and_truer_than_opencvs_writer(tmp_path):
    pictures = list(scene((360, 640), 60))
    writer = cv2.VideoWriter(str(theirs := tmp_path / "mp4v.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (640, 360))
    for picture in pictures:
        writer.write(picture)
    writer.release()
    ours = save(tmp_path / "v.mp4", pictures, period=1 / 30, length=60)
    our_psnr, their_psnr = (cv2.PSNR(np.vstack(list(read_with_opencv(p))), np.vstack(pictures)) for p in (ours, theirs))
    assert ours.stat().st_size < theirs.stat().st_size
    assert our_psnr > their_psnr


@pytest.mark.parametrize("codec", CODECS)
def test_usable_encoders_pass_quietly(codec, capfd):
    require_encoder(codec)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("codec", "reason"),
    [("h265x", "no encoder named"), ("", "no encoder named"), ("aac", "audio, not video"), ("gif", "MP4 cannot hold")],
)
def test_other_encoders_are_refused(codec, reason):
    with pytest.raises(ValueError, match=reason):
        require_encoder(codec)


def test_an_encoder_that_cannot_open_is_refused(monkeypatch):
    monkeypatch.setitem(OPTIONS, "libx265", {"preset": "absent"})
    with pytest.raises(ValueError, match=r"^the encoder 'libx265' cannot make 256x256 MP4 video here: .*$"):
        require_encoder("libx265")


def test_hevc_has_the_tag_that_apples_players_need(tmp_path):
    with av.open(str(save(tmp_path / "v.mp4", footage(3), codec="libx265"))) as container:
        assert container.streams.video[0].codec_context.codec_tag == "hvc1"


def test_each_camera_needs_an_encoder_of_its_own(monkeypatch):
    alive = weakref.WeakSet()

    class Limited:
        def __init__(self, *settings, **more):
            if len(alive) == 3:
                raise ValueError("no session is free")
            alive.add(self)

    monkeypatch.setattr("yolo_dali.encode.encoder.Encoder", Limited)
    require_encoder("mpeg4", 3)
    with pytest.raises(ValueError, match="only 3 videos at once here, and each of the 4 cameras"):
        require_encoder("mpeg4", 4)
