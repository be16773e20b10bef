"""The benchmark's footage is what it claims to be, and its comparisons and searches come out right."""

import json
import math

import av
import cv2
import pytest
import torch

from benchmarks import cameras, contenders, measure, peers, race, verify
from benchmarks.clips import HLG, write_hlg, write_looped, write_mjpeg, write_mpeg4
from benchmarks.main import main
from benchmarks.measure import Bench, Result
from benchmarks.media import Footage, Media
from harness import corpus
from yolo_dali.cli import samples

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("write", "suffix", "expected"),
    [
        (write_mjpeg, ".avi", ("yuvj422p", False, 0)),
        (write_mpeg4, ".mp4", ("yuv420p", False, 0)),
        (write_hlg, ".mov", ("yuv420p10le", True, -90)),
    ],
)
def test_a_looped_clip_keeps_its_format(tmp_path, write, suffix, expected):
    clip = write(tmp_path / f"clip{suffix}", samples.scene((64, 96), 4))
    with av.open(write_looped(tmp_path / f"long{suffix}", clip, 3)) as container:
        stream, frames = container.streams.video[0], list(container.decode(video=0))
        assert (frames[0].format.name, stream.codec_context.color_trc == HLG, frames[0].rotation) == expected
        assert [round(frame.time * samples.FPS) for frame in frames] == list(range(12))


def test_the_comparison_on_the_device_finds_wrong_and_missing_frames(tmp_path):
    files, made_of, _ = Media(tmp_path, 1).coco(6)
    differing, compared = verify.on_device(files, made_of, CPU, math.inf, in_order=False)
    assert (differing, compared) == (0, sum(im.size for im, _ in verify.read_expected(files)))

    one, other = (str(corpus.video(tmp_path / f"{seed}.mp4", count=2, seed=seed)) for seed in range(2))
    clip_bytes = 2 * 3 * 512 * 640
    assert verify.on_device([one], [one, one], CPU, math.inf) == (clip_bytes, 2 * clip_bytes)
    assert verify.on_device([one], [other], CPU, math.inf)[0] > clip_bytes // 2


@pytest.mark.parametrize(
    ("limit", "tried"), [(130, [128, 192]), (70, [128, 64]), (0, [128, 64]), (999, [128, 192, 256])]
)
def test_the_search_for_a_limit_of_cameras(limit, tried):
    def watch(count):
        return Result("", "", count, 0, 0, notes={"kept up": int(count <= limit)})

    assert [result.frames_per_second for result in cameras.ladder(watch, 128, 64)] == tried


def test_a_race_leaves_out_a_peer_that_imports_but_cannot_run(tmp_path, emulated, monkeypatch, capsys):
    def without_ffmpeg(files, device):
        raise RuntimeError("Could not load libtorchcodec.\nLikely causes")

    monkeypatch.setattr(race, "card_of", lambda device: emulated)
    monkeypatch.setattr(peers, "torchcodec", without_ffmpeg)
    files = [str(corpus.video(tmp_path / "v.mp4", count=8))]
    results = race.Race(Bench(torch.device("cpu"), 1), "video", Footage(files, files))._video_peers(files)
    assert [result.contender for result in results] == ["ceiling"]
    assert capsys.readouterr().out == "torchcodec on threads is left out: Could not load libtorchcodec.\n"


def test_a_race_on_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus.video(tmp_path / "v.mp4", count=40)
    assert main(["v.mp4", "--repeats", "2"]) == 0
    results = json.loads((tmp_path / "yolo-dali-bench/bench.json").read_text())["results"]
    ours = [result for result in results if result["contender"].startswith("yolo_dali")]
    im_bytes, im0_bytes = 40 * 3 * 512 * 640, 40 * 3 * 160 * 208
    assert [(r["differing_bytes"], r["compared_bytes"]) for r in ours] == [(0, im_bytes), (0, im_bytes + im0_bytes)]
    peers = {result["contender"] for result in results} - {result["contender"] for result in ours}
    assert peers >= {"YOLOv5's loop", "OpenCV on a thread pool", *["ceiling"] * torch.cuda.is_available()}
    assert ours[0]["notes"]["first pass frames/s"] > 0
    assert cv2.imread("yolo-dali-bench/bench.png") is not None


def test_the_exact_letterbox_races_dalis_own(tmp_path, monkeypatch):
    monkeypatch.setattr(contenders, "BATCH", 2)
    monkeypatch.setattr(measure, "PEER_SECONDS", 0.1)
    assert main(["--only", "fn-letterbox", "operator", "--repeats", "1", "--out", str(tmp_path)]) == 0
    peer, ours, _, copied = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert (ours["differing_bytes"], ours["compared_bytes"], copied["differing_bytes"]) == (0, 2 * 3 * 384 * 640, 0)
    assert peer["differing_bytes"] < peer["compared_bytes"] / 2
    assert ours["notes"]["x stock DALI"] > 0


@pytest.mark.parametrize("line", ["gone", "--repeats 0", "--scale 9", ". --only 1080p"])
def test_bad_input_gets_one_line(line, tmp_path, capsys):
    assert main([*line.split(), "--out", str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1
