"""Plays a clip as live cameras on the loopback address, in MPEG-TS or multipart JPEG, and prints its port.

Frame n of camera /k is sent at wall-clock time (n + camera_phase(k)) / FPS, so a reader can tell its age.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av

from benchmarks.clips import camera_phase, looped_packets
from yolo_dali.cli.samples import FPS


def muxed_frames(clip: Path) -> list[bytes]:
    """Muxing for each camera would make this server the limit."""
    options = {"flush_packets": "1", "mpegts_flags": "initial_discontinuity"}  # So that the loop may start over.
    muxed, ends = io.BytesIO(), [0]
    with av.open(clip, "r") as template, av.open(muxed, "w", format="mpegts", options=options) as output:
        stream = output.add_stream_from_template(template.streams.video[0])
        for packet in looped_packets(clip, 1):
            packet.stream = stream
            output.mux(packet)
            ends.append(muxed.tell())
    whole = muxed.getvalue()
    return [whole[start:end] for start, end in itertools.pairwise(ends)]


def multipart_frames(clip: Path) -> list[bytes]:
    header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
    return [header % packet.size + bytes(packet) + b"\r\n" for packet in looped_packets(clip, 1)]


def serve(clip: Path) -> None:
    with av.open(clip, "r") as container:
        is_mjpeg = container.streams.video[0].codec_context.name == "mjpeg"
    frames = multipart_frames(clip) if is_mjpeg else muxed_frames(clip)

    class Camera(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_response(200)
            if is_mjpeg:
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            offset = camera_phase(int(self.path[1:]))
            # Like a real server, start with the cached GOP, where there are GOPs.
            first = int(time.time() * FPS) if is_mjpeg else int(time.time() - 1) * FPS
            with contextlib.suppress(OSError):
                for number in itertools.count(first):
                    time.sleep(max((number + offset) / FPS - time.time(), 0))
                    self.wfile.write(frames[number % len(frames)])

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Camera)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # Ends with the benchmark, however that ends.


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
