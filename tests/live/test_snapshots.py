"""URLs that answer with one JPEG."""

import itertools
import time

import av
import pytest

from tests.live.servers import FileServer, Footage
from tests.live.watching import BY_OPENCV, numbers, watch_until
from tests.support import eventually
from yolo_dali.video.capture import VARIABLE


@pytest.fixture
def footage(tmp_path):
    return Footage(tmp_path / "v.avi", count=60, codec="mjpeg", pix_fmt="yuvj420p")


def snapshots(footage, tells_size=True):
    def reply(picture):
        def send(handler, _):
            handler.reply(200, {"Content-Type": "image/jpeg", "Content-Length": len(picture)} if tells_size else {})
            handler.wfile.write(picture)

        return send

    with av.open(str(footage.path)) as container:
        return itertools.cycle([reply(bytes(packet)) for packet in container.demux() if packet.size])


@pytest.mark.parametrize("options", ["", BY_OPENCV], ids=["by PyAV", "by OpenCV"])
@pytest.mark.parametrize(("path", "tells_size"), [("/snapshot.cgi?channel=1", True), ("/still.jpg", False)])
def test_it_is_polled(streams, keep, footage, tmp_path, device, monkeypatch, options, path, tells_size):
    monkeypatch.setenv(VARIABLE, options)
    (server := keep(FileServer(tmp_path, login="me:secret"))).faults[path] = snapshots(footage, tells_size)
    loader, began = streams(server.root.replace("//", "//me:secret@") + path, buffer=True), time.monotonic()
    asked = len(server.requests)
    seen = numbers(loader, footage, 4)
    assert seen == [*range(seen[0], seen[0] + 4)]
    assert len(server.requests) - asked <= 5 * (time.monotonic() - began) + 2
    state = loader.cameras[0]
    assert (state.decoder.name, state.reconnects) == ("opencv" if options else "ffmpeg" if device else "nvjpeg", 0)


def test_an_outage(streams, keep, footage, tmp_path):
    (server := keep(FileServer(tmp_path))).faults["/now"] = snapshots(footage)
    loader = streams(f"{server.root}/now")
    server.faults = {}
    assert "404" in eventually(lambda: loader.cameras[0].error)
    server.faults["/now"] = snapshots(footage)
    watch_until(loader, [footage], lambda cameras: cameras[0].reconnects == 1)


def test_a_recording_of_bare_jpegs_is_no_snapshot(streams, keep, footage, tmp_path):
    with av.open(str(footage.path)) as container:
        (tmp_path / "all").write_bytes(b"".join(map(bytes, container.demux())))
    loader = streams(f"{keep(FileServer(tmp_path)).root}/all", buffer=True)
    assert numbers(loader, footage, 20) == [*range(20)]
