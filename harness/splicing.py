"""Cuts, joins and re-times videos without encoding them again, as editors and recorders do."""

import functools
import random
from dataclasses import dataclass, replace
from fractions import Fraction

import av

from harness import corpus

FRAMES, RATE, TICKS_PER_FRAME = 140, 25, 3600
TICK = Fraction(1, RATE * TICKS_PER_FRAME)
CLOCK_WRAP = 2**33
STRUCTURES = {
    "h264": [
        "keyint=24:bframes=0",
        "keyint=20:bframes=3:b-adapt=0",
        "keyint=20:bframes=3:b-adapt=0:open-gop=1",
        "keyint=30:bframes=2:b-pyramid=none:ref=4:weightp=2",
    ],
    "hevc": [
        "keyint=24:open-gop=0:bframes=0",
        "keyint=20:open-gop=0:bframes=3",
        "keyint=18:open-gop=1:bframes=4",
        "keyint=25:open-gop=1:bframes=2:b-pyramid=0",
        "keyint=18:min-keyint=18:open-gop=0:radl=2",
    ],
}
# FFmpeg's own encoders. A B-frame after a key frame of theirs refers to the GOP before.
OLDER_STRUCTURES = {
    "mpeg2video": ["g=12:bf=0", "g=15:bf=2", "g=15:bf=2:flags=+cgop"],
    "mpeg4": ["g=12:bf=0", "g=15:bf=2", "g=20:bf=1:flags=+cgop"],
    "mjpeg": ["huffman=default", "huffman=optimal"],
}


@dataclass(frozen=True)
class Packet:
    data: bytes
    pts: int
    dts: int
    is_key: bool


@functools.cache
def source(folder, codec, structure, seed=0):
    """A transport stream if that can hold the codec, so that each key frame brings its parameters."""
    if codec in STRUCTURES:
        options = {"x264-params" if codec == "h264" else "x265-params": f"{structure}:scenecut=0"}
    else:
        options = dict(option.split("=") for option in f"{structure}:sc_threshold=1000000000".split(":"))
    suffix, pix_fmt = ("mkv", "yuvj422p") if codec == "mjpeg" else ("ts", "yuv420p")
    path = folder / f"{codec}-{structure}-{seed}.{suffix}".replace(":", "-")
    return corpus.video(path, count=FRAMES, codec=codec, options=options, pix_fmt=pix_fmt, rate=RATE, seed=seed)


def packets_of(path):
    with av.open(str(path)) as container:
        ticks = int(container.streams.video[0].time_base / TICK)
        coded = (packet for packet in container.demux(video=0) if packet.size)
        return [Packet(bytes(p), p.pts * ticks, p.dts * ticks, p.is_keyframe) for p in coded]


def shifted(packets, ticks):
    return [replace(packet, pts=packet.pts + ticks, dts=packet.dts + ticks) for packet in packets]


def joined(parts):
    """One clock runs through all the parts, from 0 at the first picture that is shown."""
    packets = []
    for part in parts:
        start = max((packet.pts for packet in packets), default=-TICKS_PER_FRAME) + TICKS_PER_FRAME
        shift = start - min(packet.pts for packet in part)
        packets += shifted(part, max(shift, packets[-1].dts + TICKS_PER_FRAME - part[0].dts) if packets else shift)
    return packets


def write(path, template, packets):
    muxing = {"mpegts_flags": "initial_discontinuity"}  # Lets transport streams be joined byte by byte.
    with av.open(str(template)) as old, av.open(str(path), "w", options=muxing) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in packets:
            copy = av.Packet(packet.data)
            copy.stream, copy.time_base, copy.is_keyframe = stream, TICK, packet.is_key
            copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, TICKS_PER_FRAME
            new.mux(copy)
    return path


def random_video(sources, folder, seed, codecs=STRUCTURES):
    """Returns the file, and what was done to make it."""
    rng = random.Random(seed)
    codec = rng.choice(list(codecs))
    suffix = rng.choice(["mp4", "mkv", "mov" if codec == "mjpeg" else "ts"])
    structures = rng.choices(codecs[codec], k=rng.choice([1, 1, 2]))
    clips = [source(sources, codec, rng.choice(structures), rng.randrange(2)) for _ in range(rng.choice([1, 2, 2, 3]))]
    parts, story = [], []
    for clip in clips:
        packets = packets_of(clip)
        keys = [index for index, packet in enumerate(packets[:-30]) if packet.is_key]
        start = rng.choice([0, rng.choice(keys), rng.choice(keys), rng.choice(keys) + rng.randrange(12) * bool(parts)])
        end = rng.choice([FRAMES, rng.randrange(start + 1, FRAMES)])
        parts.append(packets[start:end])
        story.append(f"{clip.stem}[{start}:{end}]")
    change = rng.choice([*RETIMINGS, "none", "none"])
    path = folder / f"v.{suffix}"
    if suffix == "ts" and rng.random() < 0.3:
        change = "each part keeps its clock"
        path.write_bytes(b"".join(write(path, *pair).read_bytes() for pair in zip(clips, parts, strict=True)))
    else:
        write(path, clips[0], RETIMINGS.get(change, lambda packets, rng: packets)(joined(parts), rng))
    return path, f"{' + '.join(story)} in {suffix}; change: {change}"


def _one_late(packets, rng):
    at = rng.randrange(len(packets))
    packets[at] = replace(packets[at], pts=packets[at].pts + int(rng.choice([1, 1.5, 3, 40]) * TICKS_PER_FRAME))
    return packets


def _one_lost(packets, rng):
    at = rng.randrange(1, len(packets) + 1)
    return packets[:at] + packets[at + 1 :]


def _pause(packets, rng):
    at, ticks = rng.choice(packets).pts, rng.randrange(200) * TICKS_PER_FRAME
    return [replace(p, pts=p.pts + ticks * (p.pts > at), dts=p.dts + ticks * (p.dts > at)) for p in packets]


RETIMINGS = {
    "one late timestamp": _one_late,
    "one lost packet": _one_lost,
    "a pause": _pause,
    "decode order": lambda packets, rng: [replace(p, pts=p.dts) for p in shifted(packets, -packets[0].dts)],
    "an early start": lambda packets, rng: shifted(packets, -rng.randrange(len(packets)) // 2 * TICKS_PER_FRAME),
    "a wrapping clock": lambda packets, rng: shifted(packets, CLOCK_WRAP - rng.randrange(100) * TICKS_PER_FRAME),
}
