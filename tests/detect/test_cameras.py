"""`yolo-dali detect` as a service: restarts, segments, outages and overload."""

import contextlib
import csv
import itertools
import json
import re
import signal
import time
from fractions import Fraction
from pathlib import Path

import av
import pytest

from harness import corpus, reference
from tests.detect import spots
from tests.live.servers import HttpCamera
from yolo_dali import LoadStreams
from yolo_dali.detect.command import camera_job
from yolo_dali.detect.results import record, writer
from yolo_dali.live import mailbox

FLAGS = "--source cameras.streams --save-txt --save-crop --save-json"


def clip(name, count, **settings):
    """Every frame has one box."""
    pictures = [spots.picture((48, 64), [(8 * (number % 8), 16, 0)]) for number in range(count)]
    return corpus.video(Path(name).absolute(), (48, 64), images=pictures, options={"g": "5", "bf": "0"}, **settings)


@pytest.fixture
def camera(spotting):
    with contextlib.closing(HttpCamera(type("Footage", (), {"path": clip("clip.mp4", 20)}))) as camera:
        Path("cameras.streams").write_text(camera.url)
        yield camera


def run_while(runs, flags, goes_on):
    """Calls `goes_on` with each frame's count, and then stops the run as a service manager does."""
    add, counts = writer.Writer.add, itertools.count(1)

    def counted(*given):
        add(*given)
        if not goes_on(next(counts)):
            signal.raise_signal(signal.SIGTERM)

    with runs.patch.context() as patch:
        patch.setattr(writer.Writer, "add", counted)
        return runs.ours(flags, status=143)


def frames_in_the_table():
    with open("ours/exp/detections.csv") as table:
        return [int(row["frame"]) for row in csv.DictReader(table)]


def frames_with_labels():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path("ours/exp/labels").iterdir())


def events(kind):
    lines = map(json.loads, Path("ours/exp/record.jsonl").read_text().splitlines())
    return [line for line in lines if line.get("event") == kind]


@pytest.mark.parametrize("flag", ["--exist-ok", "--resume"])
def test_a_restart_adds_to_the_results(spotting, flag):
    Path("cameras.streams").write_text(clip("door.mp4", 6).name)
    first = spotting.ours(f"{FLAGS} --vid-stride 2 {flag}")
    Path("ours/exp/crops/person/door.jpg").unlink()  # Its number is not used again.
    second = spotting.ours(f"{FLAGS} --vid-stride 2 {flag}")
    assert frames_in_the_table() == frames_with_labels() == [0, 2, 4, 5, 7, 9]
    assert sorted(path.name for path in Path("ours/exp/crops/person").iterdir()) == [
        f"door{n}.jpg" for n in range(2, 7)
    ]
    videos = [name for name in second if name.endswith(".mp4")]
    assert [bool(re.fullmatch(r"exp/door_\d{8}T\d{6}Z.mp4", name)) for name in videos] == [True, True]
    assert all(second[name] == data for name, data in first.items() if name.endswith((".mp4", ".txt")))
    assert [image["frame"] for image in json.loads(second["exp/detections.json"])["images"]] == [0, 2, 4, 5, 7, 9]


def test_numbers_are_not_used_again_after_a_kill(spotting):
    Path("cameras.streams").write_text(clip("door.mp4", 3).name)
    lines = spotting.ours(FLAGS)["exp/record.jsonl"].splitlines(keepends=True)
    Path("ours/exp/record.jsonl").write_bytes(b"".join(lines[:-1]))
    spotting.ours(f"{FLAGS} --exist-ok")
    assert frames_in_the_table() == frames_with_labels() == [0, 1, 2, 10_000, 10_001, 10_002]
    assert len(list(Path("ours/exp/crops/person").iterdir())) == 6


def test_a_camera_that_version_1_did_not_record(spotting):
    Path("cameras.streams").write_text(clip("door.mp4", 2).name)
    Path("ours/exp/labels").mkdir(parents=True)
    record.add(Path("ours/exp"), [{"version": 1, "settings": {}}])
    for name in ("door.mp4", "labels/door_7.txt"):
        Path("ours/exp", name).write_text("old")
    files = spotting.ours(f"{FLAGS} --exist-ok")
    assert (files["exp/door.mp4"], files["exp/labels/door_7.txt"], frames_in_the_table()) == (b"old", b"old", [8, 9])


def test_files_in_the_same_folder_leave_a_cameras_results_alone(spotting):
    Path("cameras.streams").write_text(clip("door.mp4", 3).name)
    before = {name: data for name, data in spotting.ours(FLAGS).items() if name.endswith((".jpg", ".txt", ".mp4"))}
    Path("in").mkdir()
    for _ in range(2):
        after = spotting.ours(f"{FLAGS} --exist-ok --source {clip('in/door2.mp4', 2)}")
    assert before.items() <= after.items()
    assert frames_in_the_table() == [0, 1, 2, 0, 1]


def test_segments_outages_and_the_monitors_lines(spotting, camera, capsys):
    spotting.patch.setattr(camera_job, "REPORT_SECONDS", 0.5)
    spotting.patch.setattr(mailbox, "BUFFERED_FRAMES", 1000)
    end_movie, closed = writer.Writer.end_movie, {}

    def goes_on(count):
        if count == 1:
            camera.fault = "down"
        return not (events("return") and len(list(Path("ours/exp").glob("*.mp4"))) > len(closed) + 1)

    def noted(*given):
        """The segment that an outage leaves open is closed at its time, and the camera then comes back."""
        end_movie(*given)
        if camera.fault and events("outage"):
            given[0].flush(waits=True)
            closed.update((path, path.read_bytes()) for path in Path("ours/exp").glob("*.mp4"))
            camera.fault = None

    spotting.patch.setattr(writer.Writer, "end_movie", noted)
    spotting.patch.setattr(camera_job, "GRACE_SECONDS", 1)
    run_while(spotting, f"{FLAGS} --segment 1", goes_on)
    assert closed
    assert all(path.read_bytes() == data for path, data in closed.items())
    frames = frames_in_the_table()
    assert frames == frames_with_labels() == [*range(len(frames))]
    assert sum(len(reference.frames(path)) for path in Path("ours/exp").glob("*.mp4")) == len(frames)
    (outage,), (back,) = events("outage"), events("return")
    assert (outage["camera"], outage["time"] <= back["time"], bool(outage["cause"])) == (back["camera"], True, True)
    assert 0 < sum(line["cameras"][back["camera"]]["frames"] for line in events("minute")) <= len(frames)
    assert re.search(
        r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ http://127.0.0.1:\d+/camera is back$", capsys.readouterr().err, re.M
    )


def test_an_outage_before_a_restart_gets_its_return(spotting, camera):
    run_while(spotting, f"{FLAGS} --exist-ok", lambda count: False)
    (name,) = record.Record(Path("ours/exp")).entries
    record.add(Path("ours/exp"), [record.event_line("outage", camera=name, cause="no video for 10 s")])
    run_while(spotting, f"{FLAGS} --exist-ok", lambda count: count < 300 and not events("return"))
    assert [line["camera"] for line in events("return")] == [name]
    assert not record.Record(Path("ours/exp")).down


def test_cameras_that_differ_only_in_a_secret_need_names_to_go_on(spotting, camera, capsys):
    urls = {name: f"{camera.url}?key=SECRET{number}" for number, name in enumerate(["front door", "yard"])}
    Path("cameras.streams").write_text("\n".join(urls.values()))
    assert not spotting.ours(f"{FLAGS} --exist-ok", status=2)
    assert re.search(r"several cameras show as \S+key=\*\*\*; .* put a name", capsys.readouterr().err)
    frames = []
    for names in (["front door", "yard"], ["yard"]):
        Path("cameras.streams").write_text("".join(f"{name} {urls[name]}\n" for name in names))
        files = run_while(spotting, f"{FLAGS} --exist-ok", lambda count: count < 80)
        frames.append({name: entry.next_frame for name, entry in record.Record(Path("ours/exp")).entries.items()})
    assert sorted(frames[1]) == sorted(urls)
    assert frames[1]["front door"] == frames[0]["front door"]
    assert frames[1]["yard"] > frames[0]["yard"]
    assert not any(b"SECRET" in data for data in files.values() if data)


def test_dropped_frames_are_told(spotting, camera, capsys):
    spotting.patch.setattr(camera_job, "REPORT_SECONDS", 0.3)
    spotting.patch.setattr(mailbox, "BUFFERED_FRAMES", 2)
    files = run_while(spotting, FLAGS, lambda count: time.sleep(0.2) or count < 6)
    last, shown = json.loads(files["exp/record.jsonl"].splitlines()[-1]), capsys.readouterr()
    assert (last["status"], last["cause"]) == ("damaged", f"{last['dropped']} frames were dropped")
    assert last["dropped"] >= frames_in_the_table()[-1] + 1 - 6 > 0
    assert f"Cameras dropped {last['dropped']} frames" in shown.out
    assert shown.err.count("drops frames, which come faster than they are taken") == 1
    assert sum(counts["dropped"] for line in events("minute") for counts in line["cameras"].values()) > 0


def test_the_detector_reports_drops(spotting, camera):
    with spotting.detector(camera.url) as results:
        first, _, second = next(results), time.sleep(0.5), next(results)
        assert results.dropped[first.path] >= second.frame_number - first.frame_number - 1 > 0


def test_an_interval(spotting, camera, device):
    run_while(spotting, f"{FLAGS} --interval 0.3", lambda count: count < 4)
    with open("ours/exp/detections.csv") as table:
        times = [float(row["time"]) for row in csv.DictReader(table)]
    assert times[-1] - times[0] > 0.55
    assert frames_in_the_table() == frames_with_labels()
    with LoadStreams(clip("long.mp4", 20), 64, device=device, buffer=True, interval=0.2) as loader:
        assert [batch.frame_numbers for batch in loader.batches()] == [[0], [6], [12], [18]]


def test_a_cameras_pixels_that_are_not_square(spotting):
    Path("cameras.streams").write_text(clip("door.mp4", 2, tags={"sample_aspect_ratio": Fraction(4, 3)}).name)
    spotting.ours(FLAGS)
    with av.open(str(*Path("ours/exp").glob("*.mp4"))) as container:
        assert float(container.streams.video[0].display_aspect_ratio) == 16 / 9
