"""Intact files that look suspicious get no word of damage, and cut-off ones do."""

import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from harness import corpus, reference
from yolo_dali import LoadImages, LoadStreams
from yolo_dali.cli.main import main
from yolo_dali.video.capture import VARIABLE
from yolo_dali.video.file import damage_in


def long_subtitle(folder):
    (folder / "s.srt").write_text("1\n00:00:00,100 --> 00:01:00,000\nA long goodbye\n")
    with av.open(str(folder / "s.srt")) as subtitles:

        def before(container):
            stream = container.add_stream_from_template(subtitles.streams[0])
            packet = av.Packet(b"A long goodbye")
            packet.stream, packet.time_base, packet.pts, packet.dts = stream, Fraction(1, 1000), 100, 100
            packet.duration = 60_000
            return lambda: [packet]

        return corpus.video(folder / "v.mkv", count=90, options={"g": "15"}, before=before)


def overstated(folder):
    path = corpus.video(folder / "v.mp4", count=90, options={"g": "15"}, muxing={"movflags": "frag_keyframe"})
    data = bytearray(path.read_bytes())
    for box in (b"mvhd", b"mdhd"):
        struct.pack_into(">I", data, data.index(box) + 20, 10**6)
    path.write_bytes(data)
    return path


def with_a_trailer(folder):
    path = corpus.video(folder / "v.mp4", times=[0, 1, 2, 3, 4, 5, 6, 60])
    path.write_bytes(path.read_bytes() + b"a phone's own notes on the recording")
    return path


INTACT = {
    "FLV that starts late": lambda folder: corpus.video(
        folder / "v.flv", times=range(300, 308), before=corpus.silence(9)
    ),
    "FLV": lambda folder: corpus.video(folder / "v.flv", rate=2),
    "a subtitle that outlasts the video": long_subtitle,
    "a fragmented MP4 that overstates its duration": overstated,
    "an MP4 with a trailer": with_a_trailer,
    "VP9 Profile 1": lambda folder: corpus.video(folder / "v.mkv", codec="vp9", pix_fmt="yuv444p"),
}


@pytest.mark.parametrize("kind", INTACT)
def test_no_word_of_damage(check, tmp_path, device, caplog, kind):
    loader = check(INTACT[kind](tmp_path), "ffmpeg" if "VP9" in kind else "nvdec", device=device, img_size=64)
    assert [record.message for record in caplog.records if record.name == "yolo_dali"] == []
    assert loader.damaged == {}


@pytest.mark.parametrize("vid_stride", [1, 7])
@pytest.mark.parametrize("frames_after", [0, 10])
def test_a_picture_that_pauses_while_the_sound_goes_on(tmp_path, device, caplog, frames_after, vid_stride):
    times = [*range(50), *range(6000, 6000 + frames_after)]
    path = corpus.video(
        tmp_path / "v.mp4", count=len(times), times=times, options={"g": "20"}, before=corpus.silence(9500)
    )
    expected = reference.frames(corpus.remux(path, tmp_path / "silent.mp4"))
    assert len(reference.frames(path)) < len(expected) == len(times)
    loader = LoadImages(path, 64, vid_stride=vid_stride, device=device)
    assert np.array_equal([item[2] for item in loader], expected[vid_stride - 1 :: vid_stride])
    assert loader.decoders[str(path)].name == ("ffmpeg" if device else "nvdec")
    assert not loader.damaged


def test_cap_and_check_read_on_over_a_pause(tmp_path):
    path = corpus.video(tmp_path / "v.mp4", count=9, times=[*range(5), *range(3000, 3004)], before=corpus.silence(4800))
    loader = LoadImages(path, 64, device="cpu")
    assert loader.cap.grab()
    assert len(list(loader)) == 8
    assert main(["check", str(path), "--out", str(tmp_path / "out")]) == 0


def test_a_long_soundtrack_alone_stays_on_the_card(check, tmp_path):
    check(corpus.video(tmp_path / "v.mp4", count=110, rate=1, before=corpus.silence(5000)), "nvdec", img_size=64)


@pytest.mark.parametrize(
    ("name", "codec", "muxing"),
    [
        ("v.mp4", "h264", {"movflags": "faststart"}),
        ("v.mp4", "h264", {"movflags": "frag_keyframe+empty_moov"}),
        ("v.mkv", "h264", {}),
        ("v.mkv", "h264", {"live": "1"}),
        ("v.avi", "mpeg4", {}),
        ("v.flv", "h264", {}),
        ("v.wmv", "wmv2", {}),
        ("v.mpg", "mpeg1video", {}),
        ("v.vob", "mpeg2video", {}),
        ("v.ts", "h264", {}),
    ],
    ids=str,
)
def test_each_container_shows_a_cut(tmp_path, name, codec, muxing):
    path = corpus.video(tmp_path / name, count=40, codec=codec, options={"g": "10"}, muxing=muxing)
    with av.open(str(path)) as container:
        container_name, whole = container.format.name, path.read_bytes()
    assert damage_in(path, container_name, 40) is None
    for share in (0.3, 0.55, 0.9):
        path.write_bytes(whole[: int(len(whole) * share) | 5])
        assert damage_in(path, container_name, 9) == "cut off or damaged at frame 9"


def hidden_start(folder):
    def start_early(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration
        return packets

    return corpus.remux(corpus.video(folder / "w.mp4", count=30, options={"g": "10"}), folder / "v.mp4", start_early)


@pytest.mark.parametrize(
    ("options", "decoder", "frames"),
    [("avdiscard;nonkey", "opencv", 2), ("ignore_editlist;1", "opencv", 30), ("rtsp_transport;udp", "nvdec", 25)],
)
def test_capture_options_on_a_file(card, tmp_path, monkeypatch, options, decoder, frames):
    path = hidden_start(tmp_path)
    monkeypatch.setenv(VARIABLE, options)
    loader = LoadImages(path, 64)
    assert np.array_equal([item[2] for item in loader], reference.frames(path))
    used = loader.decoders[str(path)]
    assert (loader.frame, used.name) == (frames, decoder)
    assert (options.partition(";")[0] in used.reason) == (decoder == "opencv")


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2video"])
def test_segments_that_were_joined_by_cat(check, tmp_path, device, codec):
    options = {"g": "10", "bf": "0", "x265-params": "keyint=10:open-gop=0:bframes=0"}
    whole = corpus.video(tmp_path / "whole.mkv", count=40, codec=codec, options=options)
    parts = [
        corpus.remux(whole, tmp_path / "part.ts", lambda p, at=at: p[at : at + 10]).read_bytes() for at in (0, 10, 20)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    with av.open(str(path)) as container:
        assert any(packet.is_corrupt for packet in container.demux())
    loader = check(path, "ffmpeg" if codec == "mpeg2video" else "nvdec", device=device, img_size=64)
    assert (loader.frame, loader.damaged) == (30, {})


def cover_first(source, path):
    """As some taggers leave an MP4: the box with the cover lies before the track."""
    data = source.read_bytes()
    track = data.index(b"trak", data.rindex(b"moov")) - 4
    rest = track + int.from_bytes(data[track : track + 4])
    path.write_bytes(data[:track] + data[rest:] + data[track:rest])
    return path


@pytest.mark.parametrize("options", ["", "probesize;5000000"], ids=["by us", "by OpenCV"])
def test_a_cover_before_the_track(tmp_path, device, monkeypatch, caplog, options):
    plain = corpus.video(tmp_path / "plain.mp4", count=20, before=corpus.cover_art)
    path = cover_first(plain, tmp_path / "a|b.mp4")
    assert len(reference.frames(path)) == 1
    monkeypatch.setenv(VARIABLE, options)
    loader = LoadImages(path, 64, device=device)
    assert (loader.frames, loader.total_frames, loader.cap.get(cv2.CAP_PROP_FPS)) == (20, 20, 30)
    assert np.array_equal([item[2] for item in loader], reference.frames(plain))
    assert loader.decoders[str(path)].name == ("opencv" if options else "ffmpeg" if device else "nvdec")
    with LoadStreams(path, 64, device=device, buffer=True) as camera:
        assert np.array_equal([item[2][0] for item in camera], reference.frames(plain))
    assert main(["check", str(path), "--out", str(tmp_path / "out")]) == 0
    assert [record.message for record in caplog.records if record.name == "yolo_dali"] == []


def test_a_second_track_gets_a_warning(tmp_path, device, caplog):
    loader = LoadImages(corpus.video(tmp_path / "v.mp4", before=corpus.other_video_first), 64, device=device)
    assert (len(list(loader)), loader.damaged) == (3, {})
    assert caplog.text.count("it has 2 video tracks, and only the first is read") == 1
