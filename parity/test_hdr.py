"""HLG and PQ, whose colours OpenCV maps from 4.13 on.

swscale takes three seconds of processor time to make a table, and OpenCV has one made for each file. So a single file
is read everywhere, and the others only on a machine with a GPU.
"""

import functools
import re
import struct

import av
import numpy as np
import pytest

from harness import corpus
from harness.corpus import BT2020, LIMITED
from parity.test_cut_out import assert_cuts_exactly
from parity.test_ten_bits import ROUTE, noise
from yolo_dali import LoadImages
from yolo_dali.decoders import hdr
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.bitstream import framer_for
from yolo_dali.video.tags import ColourTags, padded_packet

pytestmark = pytest.mark.colour
needs_mapping = pytest.mark.skipif(ROUTE != "nvdec", reason="needs an OpenCV that maps HDR colours")

PQ, HLG = 16, 18
P3 = (13250, 34500, 7500, 3000, 34000, 16000, 15635, 16450)
AMBIENT = struct.pack(">IHH", 3140000, 15635, 16450)
DOLBY_VISION_8_4 = bytes([1, 0, 8 << 1, 4 << 3 | 0b101, 4 << 4]).ljust(24, b"\0")
HDR10_PLUS = bytes([0xB5, 0, 0x3C, 0, 1, 4, 1, 64]) + b"\x11" * 16


def display(nits):
    return struct.pack(">8H2I", *P3, nits * 10000, 50)


def unit(kind, payload):
    return bytes([kind << 1, 1]) + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", payload + b"\x80")


def message(kind, payload):
    return unit(39, bytes([kind, len(payload)]) + payload)


def dolby_vision_unit():
    """It halves all three components, which would show if OpenCV heeded it."""
    header = f"{25:08b}{2:06b}{18:011b} 0001 0000 1 0 00 000011000 01 0 011 011 00101 0 000 0 1 1 0 111"
    curves = f"1{0:010b}{1023:010b}" * 3 + "11" + f"110 1{0:023b} 1{2**22:023b}" * 3
    matrix = "".join(f"{8192 * (index % 4 == 0):016b}" for index in range(9))
    light = f"111{matrix}{0:096b}{matrix}{65535:016b}{0:064b}{12:05b} 00 00 01{62:012b}{3079:012b}{42:010b} 1"
    bits = (header + curves + light).replace(" ", "")
    return unit(62, (int(bits, 2) << -len(bits) % 8).to_bytes(-(-len(bits) // 8)) + b"\xff" * 4)


def hdr_video(path, transfer, x265="", siting="left", codec="hevc", **settings):
    tags = {"colorspace": BT2020, "color_primaries": BT2020, "color_trc": transfer, "color_range": LIMITED}
    options = {"chroma_sample_location": siting} | ({"x265-params": x265} if x265 else {})
    return corpus.video(path, codec=codec, **settings, pix_fmt="yuv420p10le", tags=tags, options=options)


def with_units(source, path, before, after=()):
    """`before` has the unit to put ahead of each packet, by its number."""

    def change(packets):
        for number, old in enumerate(packets):
            head, tail = ([before[number]] if number in before else []), after
            head, tail = (b"".join(len(unit).to_bytes(4) + unit for unit in units) for units in (head, tail))
            new = padded_packet(head + bytes(old) + tail)
            new.pts, new.dts, new.time_base, new.is_keyframe = old.pts, old.dts, old.time_base, old.is_keyframe
            yield new

    return corpus.remux(source, path, change)


def add_boxes(path, **boxes):
    """To the sample description of an MP4 whose index comes last."""
    data = bytearray(path.read_bytes())
    added, at = b"".join((8 + len(body)).to_bytes(4) + name.encode() + body for name, body in boxes.items()), 0
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"hev1"):
        at = data.index(parent, at) if at else data.rindex(parent)
        size = int.from_bytes(data[at - 4 : at])
        data[at - 4 : at] = (size + len(added)).to_bytes(4)
    path.write_bytes(data[: at - 4 + size] + added + data[at - 4 + size :])
    return path


def test_a_phone_video_of_any_samples(card, check, tmp_path):
    size_hw = (146, 202)
    images = [noise(size_hw, levels) for levels in (range(1024), (0, 1023), range(400, 700))]
    settings = {"size_hw": size_hw, "images": images, "count": 3, "matrix": (-90, False)}
    plain = hdr_video(tmp_path / "plain.mov", HLG, "lossless=1:keyint=2", **settings)
    path = with_units(plain, tmp_path / "v.mp4", dict.fromkeys(range(3), message(148, AMBIENT)), [dolby_vision_unit()])
    with av.open(add_boxes(path, dvvC=DOLBY_VISION_8_4, amve=AMBIENT)) as container:
        assert next(container.decode(video=0)).side_data.get("DOVI_METADATA")
    if ROUTE == "nvdec":
        loader = check([corpus.video(tmp_path / "sdr.mp4", count=2), path], "nvdec", img_size=96)
        batch = list(loader.batches(3))[-1]
        assert_cuts_exactly(batch, [frame.copy() for frame in batch.originals])
    else:
        loader = LoadImages(path)
        assert len(list(loader)) == 3
        assert loader.decoders[str(path)].is_fallback


@pytest.mark.gpu
@needs_mapping
@pytest.mark.parametrize("size_hw", [(1080, 1920), (720, 1278)])
def test_hd_letterboxes(check, tmp_path, size_hw):
    check(hdr_video(tmp_path / "v.mp4", HLG, size_hw=size_hw, count=3), "nvdec")


@pytest.mark.gpu
@needs_mapping
def test_a_mastering_display_in_the_stream_or_the_container(check, tmp_path):
    plain = hdr_video(tmp_path / "plain.mp4", PQ, "keyint=4:open-gop=1", siting="topleft")
    in_stream = with_units(plain, tmp_path / "stream.mp4", {0: message(137, display(1000))})
    in_both = add_boxes(corpus.remux(in_stream, tmp_path / "both.mp4"), mdcv=display(600))
    check([in_stream, in_both, add_boxes(plain, mdcv=display(1000))], "nvdec", img_size=96)


@pytest.mark.gpu
@needs_mapping
def test_vp9(check, tmp_path):
    check(hdr_video(tmp_path / "v.mkv", HLG, codec="vp9", count=2), "nvdec", img_size=96)


@pytest.mark.parametrize(
    ("units", "accepted", "reason"),
    [
        ({0: message(137, display(1000)), 2: message(137, display(600))}, 2, "mastering display changes"),
        ({0: message(137, display(1000))}, 4, "mastering display changes"),
        ({4: message(137, display(1000))}, 4, "mastering display changes"),
        ({3: message(4, HDR10_PLUS)}, 3, "HDR10"),
    ],
    ids=["changes", "lapses", "appears", "HDR10+"],
)
def test_metadata_that_changes_the_mapping_is_refused(tmp_path, units, accepted, reason):
    plain = hdr_video(tmp_path / "plain.mp4", PQ, "keyint=4:open-gop=0:bframes=0")
    with av.open(with_units(plain, tmp_path / "v.mp4", units)) as container:
        framer = framer_for("hevc", container.streams.video[0].codec_context.extradata, 0)
        packets = list(container.demux())
    for packet in packets[:accepted]:
        framer.frame(packet)
    with pytest.raises(NotExact, match=reason):
        framer.frame(packets[accepted])


@pytest.mark.parametrize("kind", ["dynamic_hdr10_plus", "mastering_display_metadata"])
def test_metadata_on_a_packet_is_refused(kind):
    packet = padded_packet(b"\x82" * 16)
    packet.set_sidedata(av.packet.PacketSideData(av.packet.packet_sidedata_type_from_literal(kind), 88))
    with pytest.raises(NotExact, match=r"HDR10|mastering display"):
        hdr.SteadyMetadata(framer_for("vp9", b"", 0)).frame(packet)


def interpolated(table, colours):
    (corner, parts), total, before = np.divmod(colours, 1024), 0, 1024
    for axis in np.argsort(-parts).T:
        part = parts[np.arange(len(parts)), axis, None]
        total += (before - part) * table[tuple(corner.T)]
        corner, before = corner + np.eye(3, dtype=int)[axis], part
    return (total + before * table[tuple(corner.T)]) // 1024


def test_the_outermost_nodes_are_worked_out():
    """No colour lies on them. One that about equals its inner neighbour is the hardest to tell."""
    rng = np.random.default_rng(0)
    table = rng.integers(0, 65535, (65, 65, 65, 3))
    table[64, 20:40] = table[63, 20:40] + rng.integers(0, 2, (20, 65, 3))
    assert np.array_equal(hdr.measure_table(functools.partial(interpolated, table))[:, :3], table.reshape(-1, 3))


def test_only_the_last_used_tables_are_kept(monkeypatch):
    made = []
    monkeypatch.setattr(hdr.Mappings, "_probe", lambda _, metadata: made.append(metadata.tags.matrix) or "a mapping")
    mappings = hdr.Mappings(None)
    for matrix in [*range(hdr.MAX_KEPT), 0, hdr.MAX_KEPT, 0, 1]:
        mappings.of(av.VideoFrame(2, 2), ColourTags("hevc", "yuv420p10le", matrix, LIMITED, BT2020, PQ))
    assert made == [*range(hdr.MAX_KEPT + 1), 1]
