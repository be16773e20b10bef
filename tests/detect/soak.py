"""`yolo-dali detect` as a service: python -m tests.detect.soak [SECONDS]

Sixteen cameras take turns to go down, and videos are cut every five seconds. The command is stopped or killed four
times, and then runs for so many seconds. It exits with 1 if its resources grow, and fails if a row is lost or doubled.
"""

import collections
import contextlib
import csv
import itertools
import json
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import av
import psutil

from harness import corpus
from harness.yolov5_oracle import Yolov5, find_root
from tests.detect import spots
from tests.live import publish
from tests.live.servers import HttpCamera
from tests.soak import ROUNDS, SLACK, gpu_mib
from tests.support import eventually

CAMERAS, RATE, PLACES = 16, 4, 8  # Two cores keep up with that.
FLAGS = "detect --source cameras.streams --project . --exist-ok --save-txt --save-table --segment 5"
SPOTTING = """
import sys
from tests.detect.spots import Spots
from yolo_dali import Detector
from yolo_dali.cli.main import main
from yolo_dali.cli import detect as command
command.Detector = lambda *given, **named: Detector(Spots(), 64)
sys.exit(main(sys.argv[1:]))
"""


def record_lines(folder):
    return [json.loads(line) for line in (folder / "record.jsonl").read_text().split("\n")[:-1]]


@contextlib.contextmanager
def service(yolov5, ending):
    table = yolov5.scratch / "exp/detections.csv"
    size = table.stat().st_size if table.exists() else 100
    with subprocess.Popen(**yolov5.command("-c", SPOTTING, *FLAGS.split())) as process:
        try:
            eventually(lambda: table.exists() and table.stat().st_size > size, 120)
            yield psutil.Process(process.pid)
            assert process.poll() is None, "the command has ended by itself"
        finally:
            process.send_signal(ending)


def disturb(victims, seconds):
    for victim in itertools.islice(victims, max(int(seconds) // 2, 1)):
        victim.fault = "down"
        time.sleep(2)
        victim.fault = None


def check_rows(folder, kills):
    """Each frame shows one spot, a place further on than the frame before. So a lost or doubled row shows."""
    rows, lines = collections.defaultdict(list), record_lines(folder)
    with open(folder / "detections.csv") as table:
        for row in csv.DictReader(table):
            rows[row["path"]].append((int(row["frame"]), place_of(row)))
    assert len(rows) == CAMERAS
    for name, own in rows.items():
        begun = [line for line in lines if line.get("begun") == name]
        starts, stem = {line.get("first_frame") for line in begun}, begun[0].get("folder", "") + "camera"
        outages = sum(line.get("event") == "outage" and line["camera"] == name for line in lines)
        assert [frame for frame, _ in own] == sorted({frame for frame, _ in own}), f"{name} has a row twice"
        steps = [(b[0] - a[0], (b[1] - a[1]) % PLACES) for a, b in itertools.pairwise(own) if b[0] not in starts]
        assert {frames for frames, _ in steps} == {1}, f"{name} has lost rows"
        assert sum(places != 1 for _, places in steps) <= outages, f"{name} has lost frames"
        labels = {int(path.stem.rpartition("_")[2]) for path in folder.glob(f"labels/{stem}_*.txt")}
        assert labels >= {frame for frame, _ in own}
        assert len(labels) <= len(own) + kills
        assert 0 <= len(own) - sum(map(frames_in, folder.glob(f"{stem}_*.mp4"))) <= kills * (RATE + 1)
    outages = sum(line.get("event") == "outage" for line in lines)
    print(sum(map(len, rows.values())), "rows,", len(list(folder.rglob("*.mp4"))), "videos,", outages, "outages")


def place_of(row):
    """A box at an edge is clipped on that side."""
    return int(row["x1"]) // spots.CELL + 1 if int(row["x1"]) else int(row["x2"]) // spots.CELL - 2


def frames_in(path):
    """A kill within a video's first second leaves nothing to open."""
    with contextlib.suppress(av.FFmpegError), av.open(path) as container:
        return sum(1 for _ in container.decode(video=0))
    return 0


def main(seconds="600"):
    publish.FPS = RATE
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pictures = [spots.picture((64, 64), [(spots.CELL * (n % PLACES), 16, 0)]) for n in range(5 * PLACES)]
        clip = corpus.video(folder / "clip.mp4", (64, 64), images=pictures, rate=RATE, options={"g": "8", "bf": "0"})
        footage = types.SimpleNamespace(path=clip)
        cameras = [stack.enter_context(contextlib.closing(HttpCamera(footage))) for _ in range(CAMERAS)]
        (folder / "cameras.streams").write_text("\n".join(camera.url for camera in cameras))
        yolov5, victims, readings = Yolov5(find_root(), folder), itertools.cycle(cameras), []
        for ending in (signal.SIGTERM, signal.SIGKILL) * 2:
            with service(yolov5, ending):
                disturb(victims, 8)
        with service(yolov5, signal.SIGTERM) as process:
            for _ in range(ROUNDS):
                disturb(victims, int(seconds) / ROUNDS)
                samples = [time.sleep(0.1) or resources_of(process) for _ in range(10)]
                readings.append(dict(zip(SLACK, map(min, zip(*samples, strict=True)), strict=True)))
                print(readings[-1], flush=True)
        check_rows(folder / "exp", kills=2)
    grown = [key for key, slack in SLACK.items() if readings[-1][key] > max(r[key] for r in readings[:3]) + slack]
    print("grown:", grown)
    return bool(grown)


def resources_of(process):
    return process.memory_info().rss >> 20, gpu_mib(process.pid), process.num_threads(), process.num_fds()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
