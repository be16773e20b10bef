"""Cameras on the loopback address, with switches for their faults."""

import base64
import contextlib
import functools
import io
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av

from harness import corpus, reference
from harness.cache import made_once
from harness.compare import as_array, assert_same_bytes
from harness.stamps import read_stamps, stamped
from tests.live import publish
from tests.support import eventually

NULL_TS_PACKET = b"\x47\x1f\xff\x10".ljust(188, b"\xff")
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
MEDIAMTX_TLS_SETTINGS = """
rtspEncryption: optional
rtspsAddress: 127.0.0.1:{port}
rtspServerCert: {certificate.path}
rtspServerKey: {certificate.key}
"""


class Footage:
    """A clip whose frames carry their own number."""

    def __init__(self, path, size_hw=corpus.SIZE_HW, count=90, codec="h264", options=None, **settings):
        images = stamped(corpus.noisy(size_hw, count, seed=size_hw[0]))
        options = {"g": "15", "bf": "0", "x265-params": "keyint=15:open-gop=0:bframes=0", **(options or {})}
        write = functools.partial(corpus.video, path, size_hw, codec=codec, images=images, options=options, **settings)
        self.path = made_once(path, ("footage", path.suffix, size_hw, count, codec, options, settings), write)
        self.frames = reference.frames(self.path)  # Before a test sets capture options.

    def number_of(self, original):
        """Also asserts that the frame is exactly OpenCV's."""
        original = as_array(original)
        (number,) = read_stamps(original[None, len(original) // 2, :, 1])
        assert_same_bytes(original, self.frames[number])
        return number


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Certificate:
    """Self-signed, so it is its own authority."""

    def __init__(self, folder, subject="IP:127.0.0.1"):
        self.path, self.key = folder / "certificate.pem", folder / "key.pem"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=camera"
        files = ["-keyout", self.key, "-out", self.path]
        subprocess.run([*command.split(), "-addext", f"subjectAltName={subject}", *files], check=True)


class WebServer:
    def __init__(self, handler, certificate=None):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._server.handle_error = lambda *request: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.path, certificate.key)
            self.tls = context
            self._server.socket = context.wrap_socket(self._server.socket, True, do_handshake_on_connect=False)
        self.root = f"http{'s' * bool(certificate)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class FileServer(WebServer):
    """Serves a folder. `cuts` are the shares of the file at which the next replies break off.

    `/moved/NAME` redirects to `/NAME` if that is a playlist. A `login` is required of every request.
    `faults` maps a path to functions of the handler and the file's bytes, each of which gives one reply instead.
    """

    def __init__(self, folder, certificate=None, tells_size=True, cuts=(), login=None):
        self.requests, self.headers, self.faults, cuts = [], [], {}, list(cuts)
        server = self

        class Handler(QuietHandler):
            def do_GET(self):
                server.requests.append(self.path)
                server.headers.append(self.headers)
                if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
                    return self.reply(401, {"WWW-Authenticate": 'Basic realm="camera"'})
                if self.path.startswith("/moved/") and self.path.endswith(".m3u8"):
                    return self.reply(302, {"Location": self.path.removeprefix("/moved")})
                path = folder / self.path[1:].partition("?")[0]
                if fault := next(server.faults.get(self.path, iter([])), None):
                    return fault(self, path.read_bytes() if path.is_file() else b"")
                if not path.is_file():
                    return self.reply(404)
                data = path.read_bytes()
                if tells_size and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
                    first, last = int(span[1]), int(span[2] or len(data) - 1)
                    whole, data = len(data), data[first : last + 1]
                    self.reply(206, {"Content-Range": f"bytes {first}-{last}/{whole}", "Content-Length": len(data)})
                else:
                    self.reply(200, {"Content-Length": len(data)} if tells_size else {})
                self.wfile.write(data[: int(len(data) * cuts.pop(0))] if cuts else data)

        super().__init__(Handler, certificate)


class QuietHandler(BaseHTTPRequestHandler):
    def reply(self, status, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


class HttpCamera(WebServer):
    """Serves MPEG-TS or multipart JPEG.

    `fault` is None, "down", "stalled", "cut in mid-frame", "no video" or "only a stream that began late".
    """

    def __init__(self, footage, container_format="mpegts", first=0, sound=False, certificate=None):
        self.footage, self.fault, self.requests, self.headers = footage, None, [], {}
        camera = self

        class Handler(QuietHandler):
            def do_GET(self):
                camera.headers = self.headers
                camera.requests.append((self.path, self.headers["Authorization"]))
                if "token" in self.path and not self.headers["Authorization"]:
                    self.reply(401, {"WWW-Authenticate": 'Basic realm="camera"'})
                    return
                if camera.fault not in (None, "stalled", "no video"):
                    self.send_error(503)
                    return
                self.reply(200)
                options = {"flush_packets": "1", "max_interleave_delta": "1"}
                with contextlib.suppress(OSError, av.FFmpegError):
                    self.play(av.open(self, "w", container_format, container_options=options))
                    if camera.fault == "only a stream that began late":
                        options["mpegts_start_pid"] = "999"
                        output = av.open(self, "w", container_format, container_options=options)
                        publish.play(footage.path, output, 0, lambda: camera.fault != "down")

            def play(self, output):
                def may_send():
                    return camera.fault not in ("down", "only a stream that began late")

                publish.play(camera.footage.path, output, first, may_send, sound, lambda: camera.fault != "no video")

            def write(self, data):
                while camera.fault == "stalled":
                    time.sleep(0.01)
                if camera.fault == "cut in mid-frame" and len(data) > 4 * 188:
                    self.wfile.write(data[: len(data) // 376 * 188])
                    self.connection.shutdown(socket.SHUT_RDWR)
                    return
                with contextlib.suppress(OSError):
                    self.wfile.write(data)

        super().__init__(Handler, certificate)
        self.url = f"{self.root}/camera"

    def close(self):
        self.fault = "down"
        super().close()


class HastyCamera(WebServer):
    """Sends its whole clip at once, so that it opens in no time, and then only filler: for MJPEG, its last frame."""

    def __init__(self, footage, container_format="mpegts"):
        self.footage, sent = footage, io.BytesIO()
        with av.open(footage.path) as clip, av.open(sent, "w", container_format) as output:
            stream = output.add_stream_from_template(clip.streams.video[0], opaque=True)
            for packet in (packet for packet in clip.demux(video=0) if packet.size):
                packet.stream = stream
                output.mux(packet)
        data = sent.getvalue()
        filler = NULL_TS_PACKET if container_format == "mpegts" else data[data.rindex(b"Content-type") :]

        class Handler(QuietHandler):
            def do_GET(self):
                self.reply(200)
                self.wfile.write(data)
                while True:  # Until the client leaves.
                    time.sleep(0.01)
                    self.wfile.write(filler)

        super().__init__(Handler)
        self._server.socket.listen(64)
        self.url = f"{self.root}/camera"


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
    """MediaMTX, with RTSP over TCP as its only listener. With a certificate, it has RTSPS too."""

    def __init__(self, folder, certificate=None):
        self.port, self.secure_port = free_port(), free_port()
        settings = MEDIAMTX_SETTINGS.format(port=self.port)
        if certificate:
            settings += MEDIAMTX_TLS_SETTINGS.format(port=self.secure_port, certificate=certificate)
        (folder / "mediamtx.yml").write_text(settings)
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
