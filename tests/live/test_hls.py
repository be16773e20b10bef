"""HLS from servers that fail, stall or misbehave, and what each host gets to see."""

import base64
import contextlib
import gzip
import hashlib
import logging
import re
import time
from itertools import repeat

import pytest

from harness import corpus
from tests.live.servers import FileServer, HttpCamera, QuietHandler, WebServer
from tests.live.watching import BY_OPENCV, numbers
from tests.support import eventually, our_threads, run_cleanly
from yolo_dali import LoadStreams
from yolo_dali.live import hls
from yolo_dali.video.capture import VARIABLE

EVERY_FRAME = [*range(90)]
WITHOUT_THE_THIRD_SEGMENT = [*range(30), *range(45, 90)]


@pytest.fixture
def site(tmp_path, keep, wide, monkeypatch):
    """Serves six segments of 15 frames as v.m3u8."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hls, "RETRY_PAUSES_SECONDS", (0, 0))

    def site(login=None, **muxing):
        corpus.remux(wide.path, "v.m3u8", muxing={"hls_time": "0.5", "hls_list_size": "0", **muxing})
        server = keep(FileServer(tmp_path, login=login))
        server.url, server.playlist = f"{server.root}/v.m3u8", tmp_path / "v.m3u8"
        return server

    return site


@pytest.fixture(params=["", BY_OPENCV], ids=["by PyAV", "by OpenCV"])
def play(request, keep, wide, monkeypatch):
    """The numbers of all the frames, on each of the two ways to a server."""

    def play(url, options="", count=None, **arguments):
        monkeypatch.setenv(VARIABLE, "|".join(filter(None, [options, request.param])))
        return numbers(keep(LoadStreams(url, 64, device="cpu", buffer=True, **arguments)), wide, count)

    return play


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def whole(handler, data, **headers):
    handler.reply(200, {"Content-Length": len(data), **headers})
    handler.wfile.write(data)


def busy(handler, data):
    handler.reply(503)


def cut(handler, data):
    handler.reply(200, {"Content-Length": len(data)})
    handler.wfile.write(data[: len(data) // 2])


def cut_without_a_size(handler, data):
    handler.reply(200)
    handler.wfile.write(data[:1000])


def dripping(handler, data):
    handler.reply(200)
    handler.wfile.write(data[:20])
    dripping_bytes(handler)


def dripping_headers(handler, data):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nServer: ")
    dripping_bytes(handler)


def dripping_bytes(handler):
    while True:  # Until the client leaves.
        handler.wfile.write(b"#")
        time.sleep(0.02)


def endless(handler, data, status=200, headers=None):
    handler.reply(status, headers)
    while True:
        handler.wfile.write(data or bytes(1000))


def redirection(url):
    return repeat(lambda handler, data: endless(handler, data, 302, {"Location": url}))


@pytest.mark.parametrize("fault", [busy, cut, cut_without_a_size])
def test_a_segment_that_fails_once_loses_nothing(streams, site, wide, device, caplog, fault):
    (server := site()).faults = {"/v0.ts": iter([fault]), "/v4.ts": iter([fault])}
    loader = streams(server.url, buffer=True)
    assert numbers(loader, wide) == EVERY_FRAME
    assert (loader.cameras[0].decoder.name, loader.cameras[0].reconnects) == ("ffmpeg" if device else "nvdec", 0)
    assert "lost" not in caplog.text


@pytest.mark.parametrize("faults", [[busy] * 3, [dripping]], ids=["busy", "dripping"])
def test_a_recording_is_resumed_after_a_longer_outage(streams, site, wide, device, faults):
    (server := site()).faults["/v5.ts"] = iter(faults)
    loader = streams(server.url, buffer=True, timeout=2)
    assert numbers(loader, wide) == EVERY_FRAME
    assert (loader.cameras[0].decoder.name, loader.cameras[0].reconnects) == ("ffmpeg" if device else "nvdec", 1)


def test_either_way_a_segment_is_retried_and_a_recording_resumed(site, play):
    (server := site(hls_segment_type="fmp4")).faults = {"/v1.m4s": iter([cut]), "/v4.m4s": iter([busy] * 3)}
    assert play(server.url) == EVERY_FRAME


def test_a_segment_that_is_gone_is_reported_once(streams, site, wide, tmp_path, caplog):
    server = site()
    (tmp_path / "v2.ts").unlink()
    assert numbers(streams(server.url, buffer=True), wide) == WITHOUT_THE_THIRD_SEGMENT
    assert caplog.text.count("lost segments, and goes on without their frames (number 2: Server returned 404)") == 1


def test_a_segment_that_always_fails_does_not_hold_up_the_rest(streams, site, wide, caplog):
    (server := site()).faults["/v4.ts"] = repeat(busy)
    assert numbers(streams(server.url, buffer=True), wide) == [*range(60), *range(75, 90)]
    assert caplog.text.count("(number 4: Server returned 503)") == 1


def test_segments_that_leave_a_live_playlist_unplayed_are_reported(site, play, caplog):
    def window(first):
        segments = "".join(f"#EXTINF:0.5,\nv{number}.ts\n" for number in (first, first + 1))
        text = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:{first}\n{segments}"
        return lambda handler, data: whole(handler, text.encode())

    (server := site()).faults["/live.m3u8"] = iter([window(0), *[window(4)] * 99])
    seen = play(f"{server.root}/live.m3u8", count=35)
    (missed,) = map(
        int, re.findall(r"(\d) left the playlist before their turn", caplog.text)
    )  # FFmpeg may skip one more.
    assert seen == [*range(30), *range(30 + 15 * missed, 35 + 15 * missed)]


def test_a_missing_key_is_an_error(site, play, tmp_path):
    server = site(hls_enc="1")
    (tmp_path / "v.m3u8.key").unlink()
    with pytest.raises(AssertionError, match="Server returned 404"):
        play(server.url)


def test_a_key_within_the_playlist(site, play, tmp_path):
    server = site(hls_enc="1")
    key = base64.b64encode((tmp_path / "v.m3u8.key").read_bytes()).decode()
    edit(server.playlist, "v.m3u8.key", f"data:text/plain;base64,{key}")
    assert play(server.url) == EVERY_FRAME


@pytest.mark.parametrize("segment_type", ["mpegts", "fmp4"])
def test_a_server_that_ignores_ranges(site, play, segment_type):
    server = site(hls_flags="single_file", hls_segment_type=segment_type)
    server.playlist.write_text(re.sub(r"(?m)(?<=\d)@[1-9]\d{4,}$", "", server.playlist.read_text()))  # They follow on.
    server.faults = {"/v.ts": repeat(whole), "/v.m4s": repeat(whole)}
    assert play(server.url) == EVERY_FRAME


def test_a_gzipped_playlist_of_segments_named_bin(site, play):
    server = site(hls_segment_filename="v%d.bin")
    packed = {"Content-Encoding": "gzip"}
    server.faults["/v.m3u8"] = repeat(lambda handler, data: whole(handler, gzip.compress(data), **packed))
    assert play(server.url) == EVERY_FRAME


def test_a_master_playlist_by_another_name(site, play, tmp_path):
    server = site()
    (tmp_path / "watch").write_text("#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\nmoved/v.m3u8\n")
    assert play(f"{server.root}/watch") == EVERY_FRAME


def test_a_playlist_name_that_redirects_to_a_recording(site, play, wide):
    (server := site(login="me:secret")).faults["/v.m3u8"] = redirection("/all.ts")
    corpus.remux(wide.path, "all.ts")
    assert play(server.url.replace("//", "//me:secret@")) == EVERY_FRAME


def test_a_playlist_name_that_redirects_to_a_camera(site, play, keep, wide):
    camera = keep(HttpCamera(wide))
    (server := site()).faults["/v.m3u8"] = redirection(camera.url)
    assert play(server.url, "headers;X-Key: hunter2", count=3, timeout=3) == [0, 1, 2]
    assert "hunter" not in str(camera.headers)


def test_a_playlist_cannot_name_a_local_file(site, play, tmp_path):
    edit((server := site()).playlist, "\nv", f"\nfile://{tmp_path}/v")
    with pytest.raises(AssertionError, match="neither http nor https"):
        play(server.url)


@pytest.mark.parametrize(("path", "fault"), [("/v.m3u8", dripping), ("/v0.ts", dripping_headers)])
def test_a_dripping_reply_obeys_the_timeout(site, play, no_threads_left, path, fault):
    (server := site()).faults[path] = repeat(fault)
    with pytest.raises(AssertionError, match=r"no answer within 0\.5 s"):
        play(server.url, timeout=0.5)


@pytest.mark.parametrize(("path", "limit"), [("/v.m3u8", 1), ("/v0.ts", 2)])
def test_an_endless_reply_has_a_limit(site, play, monkeypatch, path, limit):
    monkeypatch.setattr(hls, "MAX_PLAYLIST_BYTES", 1 << 20)
    monkeypatch.setattr(hls, "MAX_SEGMENT_BYTES", 2 << 20)
    (server := site()).faults[path] = repeat(endless)
    with pytest.raises(AssertionError, match=f"a reply is longer than {limit} MiB"):
        play(server.url)


@pytest.mark.parametrize("options", ["", BY_OPENCV])
@pytest.mark.parametrize("fault", [dripping, dripping_headers])
def test_close_ends_a_dripping_reply(site, wide, monkeypatch, fault, options):
    monkeypatch.setenv(VARIABLE, options)
    others = set(our_threads())
    (server := site()).faults["/v5.ts"] = repeat(fault)
    with LoadStreams(server.url, device="cpu", timeout=600, buffer=True) as loader:
        assert numbers(loader, wide, 30) == [*range(30)]
        eventually(lambda: "/v5.ts" in server.requests)
    eventually(lambda: set(our_threads()) <= others)


def test_a_dripping_reply_does_not_hold_up_the_exit(site):
    (server := site()).faults["/v.m3u8"] = repeat(dripping)
    code = (
        "import sys, yolo_dali; kept = yolo_dali.LoadStreams(sys.argv[1], device='cpu', timeout=600, on_error='retry')"
    )
    run_cleanly(code, server.url)
    assert server.requests == ["/v.m3u8"]


@pytest.mark.parametrize("way", ["named", "redirected"])
def test_secrets_stay_with_their_host(site, play, keep, tmp_path, caplog, way):
    caplog.set_level(logging.DEBUG)
    home, other = site(login="me:hunter1", hls_enc="1"), keep(FileServer(tmp_path))
    elsewhere = other.root.replace("127.0.0.1", "localhost") + "/v3.ts"
    if way == "named":
        edit(home.playlist, "v3.ts", elsewhere)
    else:
        home.faults["/v3.ts"] = redirection(elsewhere)
    home.faults["/v.m3u8?token=hunter5"] = repeat(lambda to, data: whole(to, data, **{"Set-Cookie": "set=hunter2"}))
    other.faults["/v3.ts"] = iter([lambda to, data: to.reply(401, {"WWW-Authenticate": 'Basic realm="other"'})])
    options = "headers;X-Key: hunter3|user_agent;yolo|cookies;given=hunter4; path=/\ntheirs=1; domain=localhost"
    assert play(home.url.replace("//", "//me:hunter1@") + "?token=hunter5", options) == EVERY_FRAME
    for path in ("/v.m3u8.key", "/v5.ts"):
        sent = home.headers[home.requests.index(path)]
        assert (sent["X-Key"], sorted(sent["Cookie"].split("; "))) == ("hunter3", ["given=hunter4", "set=hunter2"])
    seen = {(sent["User-Agent"], sent["Cookie"], sent["X-Key"], sent["Authorization"]) for sent in other.headers}
    assert seen == {("yolo", "theirs=1", None, None)}
    assert "hunter" not in caplog.text


def test_a_digest_login(site, play):
    def md5(text):
        return hashlib.md5(text.encode()).hexdigest()

    def guarded(handler, data):
        answer = re.search(r'response="(\w+)"', handler.headers["Authorization"] or "")
        if answer and answer[1] == md5(f"{md5('me:camera:p@ss')}:once:{md5(f'GET:{handler.path}')}"):
            return whole(handler, data)
        endless(handler, data, 401, {"WWW-Authenticate": 'Digest realm="camera", nonce="once"'})

    (server := site()).faults = {"/v.m3u8": repeat(guarded), "/v2.ts": repeat(guarded)}
    assert play(server.url.replace("//", "//me:p%40ss@")) == EVERY_FRAME


def test_one_kept_connection_with_chunked_replies(site, play):
    ports = set()

    def chunked(handler, data):
        ports.add(handler.client_address[1])
        handler.protocol_version = "HTTP/1.1"
        handler.reply(200, {"Transfer-Encoding": "chunked", "Connection": "keep-alive"})
        handler.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data))

    (server := site()).faults = {f"/v{number}.ts": repeat(chunked) for number in range(6)}
    assert play(server.url) == EVERY_FRAME
    assert len(ports) == 1


def test_a_proxy_gets_every_request(site, play, keep, tmp_path, monkeypatch):
    def forward(handler, data):
        whole(handler, (tmp_path / handler.path.rpartition("/")[2]).read_bytes())

    server, proxy = site(), keep(FileServer(tmp_path))
    root = server.root.replace("127.0.0.1", "localhost")
    proxy.faults = {f"{root}/{path.name}": repeat(forward) for path in tmp_path.iterdir()}
    monkeypatch.setenv("http_proxy", proxy.root)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert play(f"{root}/v.m3u8") == EVERY_FRAME
    assert (len(proxy.requests), server.requests) == (7, [])


@pytest.mark.parametrize("name", ["HTTP_PROXY", "all_proxy", "https_proxy"])
def test_only_ffmpegs_variable_names_a_proxy(site, play, keep, tmp_path, monkeypatch, name):
    proxy = keep(FileServer(tmp_path))
    monkeypatch.setenv(name, proxy.root)
    for exempting in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(exempting, raising=False)
    assert play(site().url) == EVERY_FRAME
    assert not proxy.requests


def test_signed_links_are_sent_as_they_are_written(site, play, tmp_path):
    server, sent = site(), []

    class Verbatim(QuietHandler):
        def do_GET(self):  # noqa: N802
            sent.append(target := self.requestline.split()[1])  # Python's server folds the slashes of `path`.
            whole(self, (tmp_path / target.partition("?")[0].rpartition("/")[2]).read_bytes())

    edit(server.playlist, "v1.ts", "x//%7Ey/v1.ts?sig=a%2fb%7E|c&acl=//*")
    with contextlib.closing(WebServer(Verbatim)) as signer:
        assert play(f"{signer.root}//a%2fb//v.m3u8?t=%7e") == EVERY_FRAME
    assert sent[:3] == ["//a%2fb//v.m3u8?t=%7e", "//a%2fb//v0.ts", "//a%2fb//x//%7Ey/v1.ts?sig=a%2fb%7E|c&acl=//*"]


def test_no_log_filter_is_ever_removed(site, play, monkeypatch):
    """A thread that walks the list of filters meanwhile would skip its own, and log its URL."""
    removed = []
    monkeypatch.setattr(logging.Filterer, "removeFilter", lambda logger, filter: removed.append(filter))
    assert play(site().url) == EVERY_FRAME
    assert (removed, len(logging.getLogger("urllib3.connectionpool").filters)) == ([], 1)


@pytest.mark.parametrize("options", ["", BY_OPENCV], ids=["by PyAV", "by OpenCV"])
@pytest.mark.parametrize("second_hw", [(180, 320), (144, 256)], ids=["same size", "another size"])
def test_a_clock_that_restarts_at_a_discontinuity(streams, keep, tmp_path, monkeypatch, caplog, options, second_hw):
    monkeypatch.setenv(VARIABLE, options)
    for name, size_hw in (("a", (180, 320)), ("b", second_hw)):
        corpus.video(tmp_path / f"{name}.ts", size_hw, 75, options={"g": "25", "bf": "0"})
    segments = "#EXTINF:2.5,\na.ts\n#EXT-X-DISCONTINUITY\n#EXTINF:2.5,\nb.ts\n"
    (tmp_path / "v.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n{segments}#EXT-X-ENDLIST\n")
    loader = streams(f"{keep(FileServer(tmp_path)).root}/v.m3u8", buffer=True)
    assert len(list(loader)) == 150
    assert (loader.cameras[0].error, loader.cameras[0].reconnects) == ("", 0)
    assert [record.message for record in caplog.records if record.name == "yolo_dali"] == []
