"""MJPEG on the card: what it decodes, what it leaves to others, and cameras that share a batch."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from harness.jpegs import Kind
from yolo_dali import LoadImages
from yolo_dali.cli.main import main
from yolo_dali.decoders import mjpeg
from yolo_dali.decoders.mjpeg import CodedFrames, SharedBatches
from yolo_dali.runtime.errors import Damaged
from yolo_dali.video.tags import padded_packet

pytestmark = pytest.mark.colour

SIZE_HW = (50, 70)
USUAL = Kind(SIZE_HW, "422")
FRAME = USUAL.encoded()
QUANTISERS, HUFFMAN_TABLES, SCAN, COMMENT = 0xDB, 0xC4, 0xDA, 0xFE


def clip(path, frames, size_hw=SIZE_HW, rotation=0, **settings):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mjpeg", 30)
        for name, value in {"height": size_hw[0], "width": size_hw[1], "pix_fmt": "yuvj422p", **settings}.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, frame in enumerate(frames):
            packet = padded_packet(frame)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 30), True
            packet.pts = packet.dts = number
            container.mux(packet)
    return path


def segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def with_segment(marker, content, frame=FRAME):
    scan = frame.index(bytes([0xFF, SCAN]))
    return frame[:scan] + segment(marker, content) + frame[scan:]


def without_tables(frame):
    while (at := frame.find(bytes([0xFF, HUFFMAN_TABLES]))) > 0:
        frame = frame[:at] + frame[at + 2 + int.from_bytes(frame[at + 2 : at + 4]) :]
    return frame


def decoder_of(loader):
    (decoder,) = loader.decoders.values()
    return decoder


@pytest.mark.parametrize("layout", ["422", "420"])
@pytest.mark.parametrize("size_hw", [(6, 2), (66, 90)], ids=str)
def test_frames_of_every_kind(check, tmp_path, layout, size_hw):
    kinds = itertools.product(["noise", "photo with flat bars"], [3, 100], [0, 1], [0, 1])
    check(
        clip(tmp_path / "v.avi", [Kind(size_hw, layout, *kind).encoded() for kind in kinds], size_hw),
        "nvjpeg",
        img_size=64,
    )


@pytest.mark.parametrize(("suffix", "layout"), [("avi", "420"), ("mov", "422"), ("mkv", "422"), ("mp4", "420")])
def test_ffmpegs_own_frames(check, tmp_path, suffix, layout):
    path = corpus.video(tmp_path / f"v.{suffix}", SIZE_HW, 9, "mjpeg", pix_fmt=f"yuvj{layout}p")
    check(path, "nvjpeg", img_size=64, vid_stride=3)


def test_the_habits_of_cameras(check, tmp_path):
    frames = [
        without_tables(FRAME),
        without_tables(USUAL._replace(content="noise", quality=100, restart_mcus=2).encoded()),
        with_segment(0xE0, b"AVI1" + bytes(10)),
        with_segment(0xE2, b"ICC_PROFILE\0\1\1" + bytes(128)),
        with_segment(0xE4, b""),
        with_segment(COMMENT, b"gate \xff\xd9"),
        FRAME + bytes(100),
        FRAME + USUAL._replace(content="white").encoded(),
        *(
            USUAL._replace(quality=quality).encoded()[:-2] + b"\x12\0\x34" * 2 + b"\xff\xd9"
            for quality in range(60, 80)
        ),
    ]
    check(clip(tmp_path / "v.avi", frames), "nvjpeg", img_size=64)


@pytest.mark.parametrize("suffix", ["mkv", "mov"])
@pytest.mark.parametrize(
    "settings",
    [{"colorspace": corpus.BT709, "color_range": corpus.LIMITED}, {"color_primaries": 1}, {"rotation": 90}],
    ids=str,
)
def test_the_containers_tags(check, tmp_path, suffix, settings):
    check(clip(tmp_path / f"v.{suffix}", [FRAME] * 2, **settings), "nvjpeg", img_size=64)


def _with_mixed_padding():
    frame = bytearray(USUAL._replace(content="grey", layout="422", restart_mcus=1).encoded())
    frame[frame.index(b"\xff\xd0") - 1] ^= 1  # A grey MCU takes 20 bits.
    return bytes(frame)


REFUSED = {
    "4:4:4": (USUAL._replace(layout="444").encoded(), "not 4:2:2 or 4:2:0"),
    "grey": (USUAL._replace(layout="grey").encoded(), "not 4:2:2 or 4:2:0"),
    "another sampling": (USUAL._replace(layout="420").encoded(), "change within the file"),
    "another size": (USUAL._replace(size_hw=(52, 72)).encoded(), "change within the file"),
    "odd size": (USUAL._replace(size_hw=(51, 70)).encoded(), "odd"),
    "limited range": (with_segment(COMMENT, b"CS=ITU601\0"), "on which FFmpeg acts"),
    "flipped": (with_segment(COMMENT, b"Metasoft MJPEG Codec\0"), "on which FFmpeg acts"),
    "EXIF": (with_segment(0xE1, b"Exif\0\0II*\0\x08\0\0\0" + bytes(6)), "EXIF"),
    "Adobe's RGB": (with_segment(0xEE, b"Adobe\0\x64" + bytes(5)), "YCbCr"),
    "a field": (with_segment(0xE0, b"AVI1\1" + bytes(9)), "fields"),
    "tables that stay": (USUAL._replace(has_own_tables=True).encoded(), "leaves out a table"),
    "overflow": (
        with_segment(QUANTISERS, b"\0\1" + b"\xff" * 63, USUAL._replace(content="noise", quality=100).encoded()),
        "so large",
    ),
    "mixed padding": (_with_mixed_padding(), "damaged"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_leaves_the_card(card, tmp_path, name):
    frame, reason = REFUSED[name]
    loader = LoadImages(clip(tmp_path / "v.avi", [FRAME, frame, without_tables(FRAME)]), 64)
    list(loader)
    assert decoder_of(loader).is_fallback
    assert reason in decoder_of(loader).reason


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("layout", ["420", "444"])
def test_a_trail_camera_that_changes_its_chroma(tmp_path, device, layout, is_damaged):
    """Up to 4.12, OpenCV reads the later frames as if they had the first one's layout."""
    later = [USUAL._replace(layout=layout, quality=quality).encoded() for quality in range(70, 76)]
    expected = reference.frames(clip(tmp_path / "a.avi", [FRAME])) + reference.frames(clip(tmp_path / "b.avi", later))
    path = clip(tmp_path / "v.avi", [FRAME, *[bytes(64)] * is_damaged, *later])
    loader = LoadImages(path, 64, device=device)
    assert_same_bytes(np.stack([item[2] for item in loader]), np.stack(expected))
    assert bool(loader.damaged) == is_damaged
    assert decoder_of(loader).name == "ffmpeg" or is_damaged or layout == "444"
    assert main(["check", str(path), "--out", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize("vid_stride", [1, 3])
@pytest.mark.parametrize("blank", [range(1), range(5, 6), range(5, 105)], ids=str)
def test_the_frames_after_blank_chunks(tmp_path, device, blank, vid_stride):
    frames = [USUAL._replace(quality=20 + number % 70).encoded() for number in range(blank.stop + 14)]
    expected = reference.frames(clip(tmp_path / "whole.avi", frames))
    path = clip(tmp_path / "v.avi", [bytes(64) if number in blank else frame for number, frame in enumerate(frames)])
    (batch,) = (loader := LoadImages(path, 64, vid_stride=vid_stride, device=device)).batches(200)
    assert batch.frame_numbers == [n for n in range(vid_stride - 1, len(frames), vid_stride) if n not in blank]
    assert_same_bytes(np.stack(batch.originals), np.stack([expected[number] for number in batch.frame_numbers]))
    assert loader.damaged == {str(path): f"damaged at frame {blank.start}"}


def test_an_unwanted_frame_can_flip_the_later_ones(check, tmp_path):
    path = clip(tmp_path / "v.avi", [FRAME, FRAME, REFUSED["flipped"][0], FRAME])
    assert decoder_of(check(path, img_size=64, vid_stride=2)).is_fallback


@pytest.mark.parametrize("suffix", ["avi", "mov"])
def test_fields_that_only_the_containers_height_gives_away(card, tmp_path, suffix):
    loader = LoadImages(clip(tmp_path / f"v.{suffix}", [FRAME + FRAME] * 2, (100, 70)), 64)
    list(loader)
    assert decoder_of(loader).is_fallback


def test_cameras_share_a_batch_but_not_their_damage(card, monkeypatch):
    frames = [USUAL._replace(quality=quality).encoded() for quality in range(30, 38)]
    frames[4], frames[6] = FRAME[:-200], FRAME[:-200] + FRAME[-100:]
    shared, decode, nbytes = SharedBatches(card), mjpeg.decode, 2 * SIZE_HW[0] * SIZE_HW[1]
    has_begun, batches = threading.Event(), []

    def held_back(card, runs):
        has_begun.set()
        while not batches and len(shared._line) < len(frames):
            time.sleep(0.001)
        batches.append(len(runs))
        decode(card, runs)

    def outcome(decode_run, frame):
        with card.working():
            planes = card.empty(nbytes)
            decode_run(run := CodedFrames([frame], planes.data_ptr(), nbytes))
            return type(run.error) if run.error else planes.cpu().numpy().tobytes()

    monkeypatch.setattr(mjpeg, "decode", held_back)
    with ThreadPoolExecutor(len(frames)) as pool:
        together = [pool.submit(outcome, shared.decode, frames[0])]
        assert has_begun.wait(10)
        together += [pool.submit(outcome, shared.decode, frame) for frame in frames[1:]]
    alone = [outcome(lambda run: decode(card, [run]), frame) for frame in frames]
    assert [future.result() for future in together] == alone
    assert [index for index, found in enumerate(alone) if found is Damaged] == [4, 6]
    assert batches == [1, 7]
