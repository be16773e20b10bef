"""The two stand-ins for `cv2.VideoWriter`."""

import errno
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest

from harness import reference
from harness.stamps import read_stamps, stamped
from tests.support import REPOSITORY
from yolo_dali import VideoWriter, work_ahead
from yolo_dali.cli.samples import scene
from yolo_dali.encode import movie
from yolo_dali.encode.writers import WriterOnThread

MP4V, SIZE_WH = cv2.VideoWriter.fourcc(*"mp4v"), (208, 160)


def write_from_one_array(writer, count):
    array = np.empty((*SIZE_WH[::-1], 3), np.uint8)
    for picture in stamped(scene(SIZE_WH[::-1], count)):
        array[:] = picture
        writer.write(array)
        array[:] = 0


def numbers_in(path):
    return list(read_stamps(np.stack(reference.frames(path))[:, SIZE_WH[1] // 2, :, 1]))


@pytest.mark.parametrize(
    ("positional", "named"),
    [
        ([MP4V, 12.5, SIZE_WH], {}),
        ([cv2.CAP_FFMPEG, MP4V, 12.5, SIZE_WH, True], {}),
        ([MP4V, 12.5, SIZE_WH, [cv2.VIDEOWRITER_PROP_IS_COLOR, 1]], {}),
        ([], {"fourcc": MP4V, "fps": 12.5, "frameSize": SIZE_WH, "apiPreference": 0}),
    ],
)
def test_opencvs_arguments_give_h264(tmp_path, positional, named):
    writer = VideoWriter(str(path := tmp_path / "v.mp4"), *positional, **named)
    assert writer.isOpened()
    assert isinstance(writer, cv2.VideoWriter)
    write_from_one_array(writer, 70)
    writer.release()
    writer.release()
    assert not writer.isOpened()
    assert numbers_in(path) == list(range(70))
    with av.open(path) as container:
        assert (container.streams.video[0].codec.canonical_name, container.duration) == ("h264", 5_600_000)


def test_a_large_frame_is_copied_by_several_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("yolo_dali.encode.writers.usable_cores", lambda: 16)
    monkeypatch.setattr("yolo_dali.encode.writers.LARGE_FRAME_BYTES", 1)
    test_opencvs_writer_on_a_thread_gives_its_bytes(tmp_path)


def test_grey_frames_and_a_second_file(tmp_path):
    writer = VideoWriter()
    for name in ("a.mp4", "b.mp4"):
        assert writer.open(tmp_path / name, MP4V, 30, SIZE_WH, False)
        writer.write(np.full(SIZE_WH[::-1], 90, np.uint8))
    del writer
    assert [round(reference.frames(tmp_path / name)[0].mean() / 10) for name in ("a.mp4", "b.mp4")] == [9, 9]


def test_mistakes_raise(tmp_path):
    for name, fps, size, cause in [
        ("v.avi", 30, SIZE_WH, "name the file v.mp4"),
        ("v.mp4", 0, SIZE_WH, "fps must be above 0"),
        ("v.mp4", 30, (17_000, 16), "cannot make 17000x16"),
        ("absent/v.mp4", 30, SIZE_WH, "No such file"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause):
            VideoWriter(tmp_path / name, MP4V, fps, size)
    writer = VideoWriter(tmp_path / "v.mp4", MP4V, 30, SIZE_WH)
    for picture in (np.zeros((*SIZE_WH, 3), np.uint8), np.zeros((*SIZE_WH[::-1], 3))):
        with pytest.raises(ValueError, match=r"takes uint8 frames of \(160, 208, 3\)"):
            writer.write(picture)
    writer.release()
    with pytest.raises(ValueError, match="not open"):
        write_from_one_array(writer, 1)


def test_a_failed_write_raises(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(movie._File, "write", full)
    writer = VideoWriter(tmp_path / "v.mp4", MP4V, 30, SIZE_WH)
    write_from_one_array(writer, 3)
    with pytest.raises(OSError, match=r"No space left on device: .*v\.mp4"):
        writer.release()


def test_writers_that_are_never_released_are_finished_at_exit(tmp_path):
    code = """if True:
        import sys
        from tests.test_video_writer import *
        writers = [kind(path, MP4V, 30, SIZE_WH) for kind, path in zip((VideoWriter, WriterOnThread), sys.argv[1:])]
        for writer in writers:
            write_from_one_array(writer, 45)
    """
    paths = [tmp_path / "ours.mp4", tmp_path / "opencv.mp4"]
    subprocess.run([sys.executable, "-c", code, *paths], check=True, cwd=REPOSITORY, timeout=120)
    assert list(map(numbers_in, paths)) == [list(range(45))] * 2


def test_opencvs_writer_on_a_thread_gives_its_bytes(tmp_path):
    for kind in (cv2.VideoWriter, WriterOnThread):
        write_from_one_array(kind(str(tmp_path / f"{kind.__name__}.mp4"), MP4V, 30, SIZE_WH), 30)
    assert (tmp_path / "WriterOnThread.mp4").read_bytes() == (tmp_path / "VideoWriter.mp4").read_bytes()


def test_work_ahead_swaps_it_in_and_out():
    plain = cv2.VideoWriter
    with work_ahead("libx264"):
        assert issubclass(cv2.VideoWriter, VideoWriter)
    assert cv2.VideoWriter is plain
