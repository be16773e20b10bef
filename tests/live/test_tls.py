"""Whom we trust: https, HLS over https, and rtsps."""

import shutil

import cv2
import pytest

from parity import corpus
from tests.live import servers
from tests.live.watching import numbers
from tests.support import eventually
from yolo_dali import LoadStreams
from yolo_dali.video.capture_options import VARIABLE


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
            pytest.skip("needs the RTSP server MediaMTX: see docs/testing.md")
        server = keep(servers.RtspServer(site, certificate))
        keep(servers.publisher(wide, server.url("cam")))
        eventually(lambda: server.is_publishing("cam"))
        return f"rtsps://127.0.0.1:{server.secure_port}/cam"

    return serve


def test_a_trusted_server_plays(streams, serve, certificates, wide, device, monkeypatch):
    url, path = serve(certificates["ours"]), certificates["ours"].path
    for options, authorities in [("tls_verify;0", ""), (f"tls_verify;1|ca_file;{path}", ""), ("tls_verify;1", path)]:
        monkeypatch.setenv(VARIABLE, options)
        monkeypatch.setenv("SSL_CERT_FILE", str(authorities))
        with streams(url, timeout=4) as loader:
            assert numbers(loader, wide, 1)
            assert loader.cameras[0].decoder.name == ("opencv" if device else "nvdec")


@pytest.mark.parametrize("whose", ["a stranger's", "another host's"])
def test_an_untrusted_server_is_refused(serve, certificates, monkeypatch, whose):
    url = serve(certificates[whose])
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates["ours" if whose == "a stranger's" else whose].path))
    for options in ("tls_verify;1", "tls_verify;1|avdiscard;nonkey"):
        monkeypatch.setenv(VARIABLE, options)
        with pytest.raises(AssertionError, match="certificate"):
            LoadStreams(url, device="cpu")


@pytest.mark.parametrize("name", ["index.m3u8", "index.m3u"])
@pytest.mark.parametrize("whose", ["ours", "a stranger's"])
def test_the_segments_of_a_playlist_are_checked_too(site, keep, certificates, wide, monkeypatch, name, whose):
    segments = keep(servers.FileServer(site, certificates[whose]))
    (site / name).write_text((site / "v.m3u8").read_text().replace("\nv", f"\n{segments.root}/v"))
    url = f"{keep(servers.FileServer(site, certificates['ours'])).root}/{name}"
    monkeypatch.setenv(VARIABLE, f"tls_verify;1|ca_file;{certificates['ours'].path}")
    if whose == "ours":
        assert numbers(keep(LoadStreams(url, device="cpu", buffer=True)), wide) == [*range(90)]
    else:
        with pytest.raises(AssertionError, match="certificate"):
            LoadStreams(url, device="cpu")


def test_the_default_is_opencvs(site, keep, certificates):
    url = keep(servers.FileServer(site, certificates["a stranger's"])).root + "/v.flv"
    if cv2.VideoCapture(url, cv2.CAP_FFMPEG).isOpened():
        assert next(keep(LoadStreams(url, device="cpu")))
    else:
        with pytest.raises(AssertionError, match="certificate"):
            LoadStreams(url, device="cpu")
