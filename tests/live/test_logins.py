"""Cameras that ask for a login, over each protocol and on both ways to it."""

import contextlib
import hashlib
import re
import socket
import socketserver
import threading
import time
from urllib.parse import urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import pytest

from harness import corpus
from tests.live import servers
from tests.live.watching import BY_OPENCV, numbers
from tests.support import eventually
from yolo_dali import LoadStreams
from yolo_dali.live import camera
from yolo_dali.live.login import Login
from yolo_dali.video.capture import VARIABLE


class Guard(socketserver.ThreadingTCPServer):
    """Asks for a digest login ahead of an HTTP or RTSP server. `wrong` counts the logins that it has refused."""

    daemon_threads = True

    def __init__(self, url, algorithms):
        self.algorithms, self.password, self.wrong, guard = algorithms, "p@ss", 0, self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection(("127.0.0.1", urlsplit(url).port)) as behind,
                ):
                    threading.Thread(target=self.pass_back, args=[behind], daemon=True).start()
                    while start := self.rfile.read(4):
                        if start.startswith(b"$"):
                            behind.sendall(start + self.rfile.read(int.from_bytes(start[2:])))
                            continue
                        request = start + b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n")) + b"\r\n"
                        if guard.admits(request.decode()):
                            behind.sendall(request)
                        else:
                            self.wfile.write(guard.challenge(request.decode()).encode())
                    behind.shutdown(socket.SHUT_RDWR)

            def pass_back(self, behind):
                with contextlib.suppress(OSError):
                    while data := behind.recv(65536):
                        self.connection.sendall(data)
                    self.connection.shutdown(socket.SHUT_RDWR)

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = re.sub(r"//.*?/", f"//me:p%40ss@127.0.0.1:{self.server_address[1]}/", url, count=1)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def admits(self, request):
        if not (header := re.search(r"Authorization: Digest (.*)\r", request)):
            return False
        given, (method, target) = parse_keqv_list(parse_http_list(header[1])), request.split()[:2]
        algorithm = given.get("algorithm", "MD5")

        def hashed(*parts):
            return hashlib.new(algorithm.replace("-", ""), ":".join(parts).encode()).hexdigest()

        secret, proof = hashed("me", "a, b", self.password), (given["nc"], given["cnonce"], "auth")
        is_right = given["response"] == hashed(secret, f"for {algorithm}", *proof, hashed(method, target))
        self.wrong += not is_right
        return is_right and algorithm in self.algorithms

    def challenge(self, request):
        offers = [f'Digest realm="a, b", nonce="for {name}", qop="auth", algorithm={name}' for name in self.algorithms]
        lines = [f"{request.split()[2]} 401 Unauthorized", *re.findall(r"CSeq: \d+", request), "Content-Length: 0"]
        return "\r\n".join([*lines, *(f"WWW-Authenticate: {offer}" for offer in offers), "", ""])

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(params=["http", "hls", "rtsp"])
def unguarded(request, keep, wide, tmp_path):
    if request.param == "http":
        return keep(servers.HttpCamera(wide)).url
    if request.param == "hls":
        corpus.remux(wide.path, tmp_path / "v.m3u8", muxing={"hls_time": "0.5", "hls_list_size": "0"})
        return f"{keep(servers.FileServer(tmp_path)).root}/v.m3u8"
    request.getfixturevalue("publish")(wide, "cam")
    return request.getfixturevalue("rtsp").url("cam")


@pytest.fixture(params=["", f"rtsp_transport;tcp|{BY_OPENCV}"], ids=["by PyAV", "by OpenCV"], autouse=True)
def way(request, monkeypatch, wide):
    monkeypatch.setenv(VARIABLE, request.param)


@pytest.mark.parametrize("algorithms", [["SHA-256"], ["MD5", "SHA-256"], ["SHA-256", "MD5"]], ids=" and ".join)
def test_digests(unguarded, keep, wide, algorithms):
    guard = keep(Guard(unguarded, algorithms))
    with LoadStreams(guard.url, 64, device="cpu", timeout=3) as loader:
        assert len(numbers(loader, wide, 3)) == 3
    assert guard.wrong <= 1  # An FFmpeg that knows only MD5 has one try.


def test_a_refused_login_is_sent_three_times_and_then_rests(unguarded, keep, wide, monkeypatch, caplog):
    monkeypatch.setattr(camera, "LOCKOUT_SECONDS", 2)
    monkeypatch.setattr(camera, "FIRST_RETRY_SECONDS", 0.01)
    (guard := keep(Guard(unguarded, ["MD5"]))).password = "another"
    loader = keep(LoadStreams(guard.url, 64, device="cpu", timeout=3, on_error="retry"))
    eventually(lambda: "its login was refused; check the user and the password. The next try is in" in caplog.text)
    time.sleep(0.5)
    assert guard.wrong == 3
    assert "login was refused" in loader.cameras[0].error
    guard.password = "p@ss"
    assert numbers(loader, wide, 1)
    assert "p%40ss" not in caplog.text


def test_the_constructor_says_that_the_login_was_refused(unguarded, keep):
    (guard := keep(Guard(unguarded, ["MD5"]))).password = "another"
    with pytest.raises(AssertionError, match="its login was refused"):
        LoadStreams(guard.url, device="cpu")
    assert 1 <= guard.wrong <= 2


def test_the_example_of_rfc_7616(monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "f2/wE4q74E6zIJEtWaHKaf5wv/H5QzzpXusqGemxURZJ")
    fields = 'realm="http-auth@example.org", qop="auth, auth-int", nonce="7ypf/xlj9XXwfDPEoM4URrv/xwf94BcCAzFZH4GiTo0v"'
    offer = f'Basic realm="x", Digest {fields}, algorithm=SHA-256, Digest {fields}, algorithm=MD5'
    answer = Login().answer([offer], ("Mufasa", "Circle%20of%20Life"), "GET", "/dir/index.html")
    assert 'response="753927fa0e85d155564e2e272a28d1802ca10daf4496794697cf8db5856cb6c1"' in answer
