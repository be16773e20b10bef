"""A real browser plays what is saved."""

import http.server
import json
import os
import queue
import shutil
import signal
import subprocess
import threading

import pytest

from tests.detect.test_movie import ORANGE, flat, save, save_until_killed

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip
PAGE = b"""<!doctype html><video muted></video><script>
const video = document.querySelector("video");
const report = facts => fetch("/", {method: "POST", body: JSON.stringify(facts)});
video.onerror = () => report({error: video.error.message});
video.onended = () => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  canvas.drawImage(video, 0, 0);
  const [red, green, blue] = canvas.getImageData(0, 0, 1, 1).data;
  report({seconds: video.duration, size_hw: [video.videoHeight, video.videoWidth], last_bgr: [blue, green, red]});
};
fetch("/video").then(reply => reply.blob()).then(blob => {
  video.src = URL.createObjectURL(blob);
  video.playbackRate = 4;
  video.play();
});
</script>"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


def play_to_the_end(path):
    reports = queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            kind, body = ("video/mp4", path.read_bytes()) if self.path == "/video" else ("text/html", PAGE)
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        profile = f"--user-data-dir={path.parent / 'profile'}"
        command = [CHROMIUM, *FLAGS, *as_root, profile, f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, start_new_session=True) as browser:
            try:
                return reports.get(timeout=120)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()


def test_a_video_of_several_stretches(tmp_path):
    # A browser would take untagged 720p for BT.709.
    pictures = [flat((720, 1280), (200, 40, 10))] * 14 + [flat((720, 1280))] * 11
    assert play_to_the_end(save(tmp_path / "v.mp4", pictures)) == {
        "seconds": pytest.approx(2.5),
        "size_hw": [720, 1280],
        "last_bgr": pytest.approx(ORANGE, abs=4),
    }


def test_a_killed_video(tmp_path):
    assert play_to_the_end(save_until_killed(tmp_path / "v.mp4")) == {
        "seconds": pytest.approx(5),
        "size_hw": [96, 128],
        "last_bgr": pytest.approx(ORANGE, abs=4),
    }
