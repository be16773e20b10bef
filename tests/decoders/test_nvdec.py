"""The core, when the driver misbehaves."""

import itertools
from concurrent.futures import ThreadPoolExecutor, wait

import av
import numpy as np
import pytest

from harness import corpus
from harness import stand_in_driver as driver
from yolo_dali import LoadImages, release
from yolo_dali.device.captures import no_decoder_starts_or_ends
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.bitstream import framer_for


def taken_over(check, clip, **settings):
    (used,) = check(clip, device="cpu", img_size=64, **settings).decoders.values()
    assert used.is_fallback
    return used


@pytest.mark.parametrize("vid_stride", [1, 10])
@pytest.mark.parametrize(
    ("status", "reason"),
    [(driver.INVALID, "does not vouch"), (driver.ERROR, "damaged data"), (driver.CONCEALED, "damaged data")],
)
def test_only_success_passes(emulated, check, long_clip, monkeypatch, status, reason, vid_stride):
    """With a stride, the doubtful picture is one that a wanted frame is predicted from."""
    pictures, decode = itertools.count(), emulated.driver._decode

    def doubting(handle, parser, picture):
        picture.status = status if next(pictures) == 125 else picture.status
        return decode(handle, parser, picture)

    monkeypatch.setattr(emulated.driver, "_decode", doubting)
    used = taken_over(check, long_clip, vid_stride=vid_stride, memory_budget=2**22)
    assert reason in used.reason
    assert 60 <= used.from_frame <= 125


@pytest.mark.parametrize("fault", ["dropped", "swapped", "repeated"])
def test_frames_in_another_order_are_not_handed_out(emulated, check, long_clip, monkeypatch, fault):
    parse, faults = emulated.driver.cuvidParseVideoData, []

    def faulty(handle, packet):
        parser = emulated.driver.parsers[handle]
        if not faults and len(parser.unshown) > 1 and parser.delayed:
            faults.append(fault)
            if fault == "dropped":
                parser.delayed.clear()
            elif fault == "repeated":
                parser.delayed.append(parser.delayed[0])
            else:
                parser.delayed.appendleft(parser.unshown[max(parser.unshown)])
        return parse(handle, packet)

    monkeypatch.setattr(emulated.driver, "cuvidParseVideoData", faulty)
    assert "another order" in taken_over(check, long_clip).reason


@pytest.mark.parametrize(
    ("function", "error", "reason"),
    [
        ("cuvidCreateDecoder", driver.OUT_OF_MEMORY, "the GPU ran out of memory"),
        ("cuvidCreateVideoParser", 999, "cuvidCreateVideoParser returned CUDA error 999"),
        ("cuvidGetDecodeStatus", 801, "cuvidGetDecodeStatus returned CUDA error 801"),
        ("cuvidMapVideoFrame64", 205, "cuvidMapVideoFrame64 returned CUDA error 205"),
        ("cuMemcpy2DAsync_v2", 1, "cuMemcpy2DAsync_v2 returned CUDA error 1"),
    ],
)
def test_a_failed_call_is_named_and_passes(emulated, check, long_clip, monkeypatch, function, error, reason):
    with monkeypatch.context() as failing:
        failing.setattr(emulated.driver, function, lambda *arguments: error)
        assert reason in taken_over(check, long_clip).reason
    assert not emulated.driver.sessions
    assert check(long_clip, device="cpu", img_size=64).decoders[str(long_clip)].name == "nvdec"


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_any_header_is_read_or_refused(tmp_path, codec, suffix):
    """CI runs this under AddressSanitizer too."""
    with av.open(corpus.video(tmp_path / f"v.{suffix}", count=12, codec=codec)) as container:
        stream = container.streams.video[0]
        whole = [stream.codec_context.extradata, *(bytes(packet) for packet in container.demux(stream) if packet.size)]
    rng, refusals = np.random.default_rng(0), set()
    for _ in range(4000):
        parts, index = list(whole), rng.integers(len(whole)) * rng.integers(2)
        part = np.frombuffer(parts[index], np.uint8)[: None if rng.random() < 0.8 else rng.integers(1, 90)].copy()
        part[rng.integers(min(len(part), 120 if index < 2 else 24), size=3)] = rng.choice(
            [0, 255, *rng.integers(256, size=4)], 3
        )
        parts[index] = part.tobytes()
        try:
            framer = framer_for(codec, parts[0], 0)
            orders = [framer.frame(av.Packet(packet)).order for packet in parts[1:]]
        except NotExact as refusal:
            refusals.add(str(refusal))
        else:
            assert len(set(orders)) == len(orders) or codec == "hevc"  # Its orphans have no order.
    assert len(refusals) >= 6


def test_decoders_wait_while_a_graph_is_captured(card, tmp_path):
    path = corpus.video(tmp_path / "v.mp4")
    assert len(list(LoadImages(path))) == 8
    with ThreadPoolExecutor(1) as pool:
        for work in (release, lambda: next(LoadImages(path))):
            with no_decoder_starts_or_ends():
                future = pool.submit(work)
                assert wait([future], 0.5).not_done
            future.result()
