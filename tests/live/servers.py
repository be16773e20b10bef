"""Cameras on the loopback address, with switches for their faults."""

import contextlib
import functools
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av

from parity import corpus, reference
from parity.compare import as_array, assert_same_bytes
from tests.live import publish
from tests.support import eventually
from yolo_dali.cli.samples import read_stamp, stamped

MEDIAMTX_SETTINGS = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
paths:
  all_others:
"""


class Footage:
    """A clip whose frames carry their own number."""

    def __init__(self, path, size_hw=corpus.SIZE_HW, count=90, codec="h264", options=None, **settings):
        images = stamped(corpus.noisy(size_hw, count, seed=size_hw[0]))
        options = {"g": "15", "bf": "0", "x265-params": "keyint=15:open-gop=0:bframes=0", **(options or {})}
        self.path = corpus.video(path, size_hw, codec=codec, images=images, options=options, **settings)

    @functools.cached_property
    def frames(self):
        return reference.frames(self.path)

    def number_of(self, original):
        """Also asserts that the frame is exactly OpenCV's."""
        original = as_array(original)
        number = read_stamp(original[len(original) // 2, :, 1])
        assert_same_bytes(original, self.frames[number])
        return number


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class HttpCamera:
    """Serves MPEG-TS or multipart JPEG. `fault` is None, "down", "stalled" or "cut in mid-frame"."""

    def __init__(self, footage, container_format="mpegts", first=0):
        self.footage, self.fault, self.requests = footage, None, []
        camera = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                camera.requests.append((self.path, self.headers["Authorization"]))
                if "token" in self.path and not self.headers["Authorization"]:
                    self.send_response(401)
                    self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                    self.end_headers()
                    return
                if camera.fault not in (None, "stalled"):
                    self.send_error(503)
                    return
                self.send_response(200)
                self.end_headers()
                with contextlib.suppress(OSError, av.FFmpegError):
                    output = av.open(self, "w", container_format, options={"flush_packets": "1"})
                    publish.play(camera.footage.path, output, first, lambda: camera.fault != "down")

            def write(self, data):
                while camera.fault == "stalled":
                    time.sleep(0.01)
                if camera.fault == "cut in mid-frame" and len(data) > 4 * 188:
                    self.wfile.write(data[: len(data) // 376 * 188])
                    self.connection.shutdown(socket.SHUT_RDWR)
                    return
                with contextlib.suppress(OSError):
                    self.wfile.write(data)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/camera"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.fault = "down"
        self._server.shutdown()
        self._server.server_close()


class Process:
    def __init__(self, *command, cwd=None):
        self._start = functools.partial(subprocess.Popen, list(map(str, command)), cwd=cwd)
        self.start()

    def start(self):
        self.process = self._start()

    def close(self):
        self.process.kill()
        self.process.wait()


def publisher(footage, url, container_format="rtsp"):
    return Process(sys.executable, publish.__file__, footage.path, container_format, url)


class RtspServer(Process):
    """MediaMTX, with RTSP over TCP as its only listener."""

    def __init__(self, folder):
        self.port = free_port()
        (folder / "mediamtx.yml").write_text(MEDIAMTX_SETTINGS.format(port=self.port))
        super().__init__("mediamtx", "mediamtx.yml", cwd=folder)

    def start(self):
        super().start()
        eventually(lambda: is_listening(self.port))

    def url(self, name):
        return f"rtsp://127.0.0.1:{self.port}/{name}"

    def is_publishing(self, name):
        with socket.create_connection(("127.0.0.1", self.port), timeout=10) as client:
            client.sendall(f"DESCRIBE {self.url(name)} RTSP/1.0\r\nCSeq: 1\r\n\r\n".encode())
            return b" 200 " in client.recv(4096)
