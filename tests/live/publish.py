"""Plays a clip in a loop to a URL, in real time: python publish.py CLIP FORMAT URL"""

import contextlib
import itertools
import sys
import time

import av
import numpy as np

FPS = 30


def play(clip, output, first=0, may_send=lambda: True, sound=False, has_video=lambda: True):
    with av.open(str(clip)) as template:
        stream = output.add_stream_from_template(source := template.streams.video[0], opaque=True)
        ticks = int(1 / source.time_base / FPS)
        packets = [(bytes(p), p.is_keyframe, p.pts - p.dts) for p in template.demux(source) if p.size]
        time_base = source.time_base
    audio = output.add_stream("mp2", 44100, layout="mono") if sound else None
    start = time.monotonic()
    for count in itertools.count():
        time.sleep(max(start + count / FPS - time.monotonic(), 0))
        if not may_send():
            return
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 44100 // FPS), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 44100, count * 44100 // FPS
            output.mux(audio.encode(silence))
        if not has_video():
            continue
        data, is_keyframe, delay = packets[(first + count) % len(packets)]
        packet = av.Packet(data)
        packet.stream, packet.time_base, packet.is_keyframe = stream, time_base, is_keyframe
        packet.dts, packet.pts = count * ticks, count * ticks + delay
        output.mux(packet)


if __name__ == "__main__":
    clip, container_format, url = sys.argv[1:]
    while True:
        options = {"listen": "1"} if container_format == "flv" else {"rtsp_transport": "tcp"}
        with contextlib.suppress(av.FFmpegError), av.open(url, "w", container_format, options=options) as output:
            play(clip, output)
        time.sleep(0.02)
