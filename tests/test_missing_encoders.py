"""A PyAV that is built without x264, x265 and libvpx, or with no encoder at all."""

import functools

import av
import pytest

from harness import corpus
from yolo_dali.cli import doctor
from yolo_dali.cli.main import main
from yolo_dali.decoders import probes


@pytest.fixture
def without(monkeypatch):
    def without(*codecs):
        for codec in codecs:
            monkeypatch.setitem(probes.ENCODERS, codec, (f"absent-{codec}", {}))
        monkeypatch.setattr(probes, "conversion_for", functools.partial(probes.conversion_for))  # Not yet kept.
        for probe in ("orientation_for", "garbles_interlaced"):
            monkeypatch.setattr(probes, probe, getattr(probes, probe).__wrapped__)

    return without


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp8", "vp9"])
def test_video_falls_back_with_the_true_reason(without, check, tmp_path, codec):
    without(codec)
    (used,) = check(corpus.video(tmp_path / "v.mkv", codec=codec), "cpu").decoders.values()
    assert f"PyAV has no absent-{codec} encoder" in used.reason


@pytest.mark.colour
def test_other_codecs_stay_on_the_card_without_x264(without, check, tmp_path):
    without("h264")
    check(corpus.video(tmp_path / "v.mp4", codec="vp9", matrix=(90, False)), "nvdec")


def test_the_interlace_probe_and_doctor_survive_with_no_encoder(without, best_card, monkeypatch, capsys):
    without(*probes.ENCODERS)
    assert probes.garbles_interlaced() is None
    monkeypatch.setattr(doctor, "card_of", lambda device: best_card)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "not usable: PyAV has no absent-h264 encoder" in report
    assert "PyAV has no absent-vp9 encoder" in report


def test_demo_says_what_it_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libx264"})
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "PyAV has no libx264 encoder" in capsys.readouterr().err
