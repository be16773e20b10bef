"""The benchmark's footage is what it claims to be, and its comparisons and searches come out right."""

import math

import av
import pytest
import torch

from harness import corpus
from yolo_dali.cli import samples
from benchmarks import cameras, verify
from benchmarks.measure import Result
from benchmarks.media import Media

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("write", "suffix", "expected"),
    [
        (samples.write_mjpeg, ".avi", ("yuvj422p", False, 0)),
        (samples.write_mpeg4, ".mp4", ("yuv420p", False, 0)),
        (samples.write_hlg, ".mov", ("yuv420p10le", True, -90)),
    ],
)
def test_a_looped_clip_keeps_its_format(tmp_path, write, suffix, expected):
    clip = write(tmp_path / f"clip{suffix}", samples.scene((64, 96), 4))
    with av.open(samples.write_looped(tmp_path / f"long{suffix}", clip, 3)) as container:
        stream, frames = container.streams.video[0], list(container.decode(video=0))
        assert (frames[0].format.name, stream.codec_context.color_trc == samples.HLG, frames[0].rotation) == expected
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
