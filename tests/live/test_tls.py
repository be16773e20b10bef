"""Whom we trust: https, HLS over https, and rtsps."""

import shutil
import ssl
from itertools import repeat

import cv2
import pytest

from harness import corpus
from tests.live import servers
from tests.live.watching import BY_OPENCV, numbers
from tests.support import eventually
from yolo_dali import LoadStreams
from yolo_dali.video.capture import VARIABLE


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    subjects = {"ours": "IP:127.0.0.1", "a stranger's": "IP:127.0.0.1", "another host's": "DNS:camera.invalid"}
    return {name: servers.Certificate(tmp_path_factory.mktemp("tls"), subject) for name, subject in subjects.items()}


@pytest.fixture
def site(tmp_path, wide):
    corpus.remux(wide.path, tmp_path / "v.flv")
    corpus.remux(wide.path, tmp_path / "v.m3u8", muxing={"hls_time": "1", "hls_list_size": "0"})
    return tmp_path


@pytest.fixture(params=["https", "hls", "rtsps"])
def serve(request, site, keep, wide):
    def serve(certificate):
        if request.param != "rtsps":
            return keep(servers.FileServer(site, certificate)).root + (
                "/v.m3u8" if request.param == "hls" else "/v.flv"
            )
        if not shutil.which("mediamtx"):
            pytest.skip("needs the RTSP server MediaMTX")
        server = keep(servers.RtspServer(site, certificate))
        keep(servers.publisher(wide, server.url("cam")))
        eventually(lambda: server.is_publishing("cam"))
        return f"rtsps://127.0.0.1:{server.secure_port}/cam"

    return serve


def test_a_trusted_server_plays(streams, serve, certificates, wide, device, monkeypatch):
    url, path = serve(certificates["ours"]), certificates["ours"].path
    for options, authorities in [(f"ca_file;{path}", ""), ("", path)]:
        monkeypatch.setenv(VARIABLE, options)
        monkeypatch.setenv("SSL_CERT_FILE", str(authorities))
        with streams(url, timeout=4) as loader:
            assert numbers(loader, wide, 1)
            assert loader.cameras[0].decoder.name == ("ffmpeg" if device else "nvdec")


@pytest.mark.parametrize("whose", ["a stranger's", "another host's"])
def test_an_untrusted_server_is_refused(serve, certificates, monkeypatch, whose):
    url = serve(certificates[whose])
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates["ours" if whose == "a stranger's" else whose].path))
    for options in ("", BY_OPENCV):
        monkeypatch.setenv(VARIABLE, options)
        with pytest.raises(AssertionError, match="certificate"):
            LoadStreams(url, device="cpu")


@pytest.mark.parametrize("name", ["index.m3u8", "index.m3u"])
@pytest.mark.parametrize("whose", ["ours", "a stranger's"])
def test_the_segments_of_a_playlist_are_checked_too(site, keep, certificates, wide, monkeypatch, name, whose):
    segments = keep(servers.FileServer(site, certificates[whose]))
    (site / name).write_text((site / "v.m3u8").read_text().replace("\nv", f"\n{segments.root}/v"))
    url = f"{keep(servers.FileServer(site, certificates['ours'])).root}/{name}"
    monkeypatch.setenv(VARIABLE, f"ca_file;{certificates['ours'].path}")
    if whose == "ours":
        assert numbers(keep(LoadStreams(url, device="cpu", buffer=True)), wide) == [*range(90)]
    else:
        with pytest.raises(AssertionError, match="certificate"):
            LoadStreams(url, device="cpu")


@pytest.mark.parametrize("options", ["", BY_OPENCV])
@pytest.mark.parametrize("part", ["v.m3u8.key", "v1.ts"])
def test_keys_and_encrypted_segments_are_checked_too(tmp_path, keep, certificates, wide, monkeypatch, part, options):
    monkeypatch.chdir(tmp_path)
    corpus.remux(wide.path, "v.m3u8", muxing={"hls_time": "1", "hls_list_size": "0", "hls_enc": "1"})
    stranger = keep(servers.FileServer(tmp_path, certificates["a stranger's"]))
    (tmp_path / "v.m3u8").write_text((tmp_path / "v.m3u8").read_text().replace(part, f"{stranger.root}/{part}"))
    monkeypatch.setenv(VARIABLE, options)
    loader = keep(LoadStreams(f"{keep(servers.FileServer(tmp_path)).root}/v.m3u8", device="cpu", on_error="retry"))
    assert "certificate" in eventually(lambda: loader.cameras[0].error)
    assert not stranger.requests


@pytest.mark.parametrize("options", ["", BY_OPENCV])
@pytest.mark.parametrize("way", ["https", "rtmps", "redirection"])
def test_no_request_reaches_an_unchecked_server(site, keep, certificates, monkeypatch, way, options):
    heard = []

    class Handler(servers.QuietHandler):
        def handle(self):
            heard.append(self.connection.recv(1))

    url = keep(servers.WebServer(Handler, certificates["a stranger's"])).root.replace("//", "//me:secret@") + "/v/v.flv"
    (plain := keep(servers.FileServer(site))).faults["/v"] = repeat(lambda to, _: to.reply(302, {"Location": url}))
    monkeypatch.setenv(VARIABLE, options)
    with pytest.raises(AssertionError, match="Failed to open"):
        LoadStreams(f"{plain.root}/v" if way == "redirection" else url.replace("https", way), device="cpu")
    assert not any(heard)


def test_opencv_plays_a_trusted_server_and_never_connects_to_it(serve, keep, certificates, wide, monkeypatch):
    url, opened, real = serve(certificates["ours"]), [], cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda name, *rest: opened.append(name) or real(name, *rest))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates["ours"].path))
    monkeypatch.setenv(VARIABLE, "avdiscard;nonkey|rtsp_transport;tcp")
    if url.startswith(("rtsps", "rtmps")):  # No gateway speaks these.
        with pytest.raises(AssertionError, match="certificate cannot be checked: only OpenCV can read this stream"):
            LoadStreams(url, device="cpu", timeout=4)
        assert not opened
        return
    first, second = numbers(keep(LoadStreams(url, device="cpu", buffer=True, timeout=4)), wide, 2)
    assert (first % 15, second) == (0, (first + 15) % 90)
    assert [name.startswith("http://127.0.0.1:") for name in opened] == [True]


def test_opencv_seeks_in_a_download_behind_a_login(tmp_path, keep, certificates, monkeypatch):
    footage = servers.Footage(tmp_path / "v.mp4", count=30, options={"crf": "5"})  # Its index is at the end.
    server = keep(servers.FileServer(tmp_path, certificates["ours"], login="me:secret"))
    monkeypatch.setenv(VARIABLE, f"ca_file;{certificates['ours'].path}|{BY_OPENCV}")
    url = f"{server.root}/v.mp4".replace("//", "//me:secret@")
    assert numbers(keep(LoadStreams(url, device="cpu", buffer=True)), footage) == [*range(30)]


def test_opencv_is_not_let_past_the_check_by_a_whitelist(site, keep, certificates, monkeypatch):
    server = keep(servers.FileServer(site, certificates["a stranger's"]))
    monkeypatch.setenv(VARIABLE, "protocol_whitelist;https,tls,tcp")
    with pytest.raises(AssertionError, match="certificate cannot be checked: protocol_whitelist has to include http"):
        LoadStreams(f"{server.root}/v.flv", device="cpu")
    assert not server.requests


@pytest.mark.parametrize("options", ["tls_verify;0", f"tls_verify;0|{BY_OPENCV}"])
@pytest.mark.parametrize("name", ["v.flv", "v.m3u8"])
@pytest.mark.filterwarnings("error::urllib3.exceptions.InsecureRequestWarning")
def test_the_check_can_be_turned_off(site, keep, certificates, wide, monkeypatch, name, options):
    monkeypatch.setenv(VARIABLE, options)
    url = keep(servers.FileServer(site, certificates["another host's"])).root + f"/{name}"
    assert numbers(keep(LoadStreams(url, device="cpu", buffer=True)), wide) == [*range(90)]


@pytest.mark.parametrize("options", ["tls_verify;0", f"tls_verify;0|{BY_OPENCV}"])
@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
def test_without_the_check_an_old_cameras_tls_will_do(site, keep, certificates, wide, monkeypatch, options):
    monkeypatch.setenv(VARIABLE, options)
    server = keep(servers.FileServer(site, certificates["ours"]))
    server.tls.minimum_version = server.tls.maximum_version = ssl.TLSVersion.TLSv1
    server.tls.set_ciphers("ECDHE-ECDSA-AES128-SHA:@SECLEVEL=0")
    assert numbers(keep(LoadStreams(f"{server.root}/v.m3u8", device="cpu", buffer=True)), wide) == [*range(90)]
