"""`yolo-dali detect` loses nothing, where detect.py does."""

import csv
import errno
import json
import os
import shutil
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import pytest

from harness import corpus, reference
from harness.detect_runs import comparable, contents
from tests.live import servers
from yolo_dali.cli import detect as command
from yolo_dali.cli.main import main
from yolo_dali.detect.results import clearing
from yolo_dali.detect.results.names import NamedSource, Saves, give_names, ranks_of
from yolo_dali.detect.results.record import Entry, Record
from yolo_dali.detect.results.writer import Writer, named_crops
from yolo_dali.encode.movie import Pace

EVERYTHING = "--save-txt --save-crop --save-csv --save-table --max-det 3"
ALL = Saves(True, True, True, True, True)


def put(source, **names):
    for original, copies in names.items():
        for copy in copies:
            Path(copy).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(next(source.glob(f"{original}.*")), copy)


def rows_of(files, name="detections.csv"):
    return list(csv.reader(files[f"exp/{name}"].decode().splitlines()))


def times_of(path):
    with av.open(str(path)) as container:
        return [round(frame.time, 3) for frame in container.decode(video=0)]


@pytest.mark.parametrize(
    ("paths", "saves", "expected"),
    [
        ("/x/a.jpg /y/b.jpg /y/b.mp4", ALL._replace(crops=False), "a b b"),
        ("/x/1/a.mp4 /x/2/a.mp4 /x/2/b.mp4", ALL, "1/a 2/a 2/b"),
        ("/x/A/1.jpg /x/B/1.jpg /x/B/9.jpg", ALL, "A/1 B/1 B/9"),
        ("/x/a.mp4 /x/deep/er/a.mkv", ALL, "a deep/er/a"),
        ("/x/a.jpg /x/a.png /x/y/b.jpg", ALL, "a.jpg a.png b"),
        ("/x/a.jpg /x/a.png", ALL._replace(labels=False), "a a"),
        ("/x/a.mkv /x/a.mp4", ALL, "a.mkv a.mp4"),
        ("/x/a_1.jpg /x/a_01.jpg /x/a.mp4", ALL, "a_1.jpg a_01 a.mp4"),
        ("/x/a.jpg /y/a.jpg", Saves(False, False, False, False, True), "a a"),
        ("rtsp_//one/stream1 rtsp_//two/../stream1", ALL, "one/stream1 two/__/stream1"),
    ],
)
def test_names_change_only_at_a_clash(paths, saves, expected):
    sources = [NamedSource(path, not path.endswith(("jpg", "png"))) for path in paths.split()]
    give_names(sources, {}, saves, False, None)
    assert [source.folder + source.stem for source in sources] == expected.split()


def test_a_changed_name_takes_no_others():
    sources = [NamedSource(f"/x/{name}", False) for name in ("a.jpg", "a.png", "a.jpg.png")]
    give_names(sources, {}, ALL, False, None)
    assert len({source.label(None) for source in sources}) == 3


def test_earlier_names_are_kept_unless_they_now_clash():
    earlier = {path: NamedSource(path, False) for path in ("/x/a.jpg", "/x/a.png", "/x/b.jpg")}  # Without labels.
    sources = [NamedSource(path, False) for path in ("/x/a.png", "/x/b.jpg", "/x/b.png")]
    give_names(sources, earlier, ALL, False, None)
    assert [source.label(None) for source in sources][1:] == ["labels/b.txt", "labels/b.png.txt"]
    assert sources[0].label(None) != earlier["/x/a.jpg"].label(None)


def test_one_rank_has_all_whose_crops_may_meet():
    sources = [NamedSource(f"/{name}.jpg", False) for name in ("a1", "a12", "a2", "a25", "b")]
    assert ranks_of(sources, 2, ALL) == [0, 0, 1, 1, 0]


def test_folders_are_kept_on_request(runs, source):
    put(source, a=["in/A/1.jpg", "in/B/deep/2.jpg"])
    assert {"exp/1.jpg", "exp/labels/2.txt"} <= set(runs.ours("--source in/** --save-txt"))
    files = runs.ours("--source in/** --save-txt --keep-folders")
    assert {"exp2/A/1.jpg", "exp2/labels/B/deep/2.txt"} <= set(files)


def test_a_project_that_links_to_an_unmounted_disk(runs, tmp_path, capsys):
    (tmp_path / "ours").symlink_to("unmounted")
    runs.ours("", status=2)
    assert "ours is not a folder, nor a link to one" in capsys.readouterr().err


def test_a_list_says_that_it_saves_no_pictures(runs, source, caplog):
    Path("list.txt").write_text(f"{source}/a.jpg\n")
    assert "exp/a.jpg" not in runs.ours("--source list.txt")
    assert "No pictures or videos are saved for a .txt list" in caplog.text


def test_a_video_that_the_encoder_refuses_stops_no_others(runs, source):
    put(source, wider=["in/z.mkv"])
    corpus.video(runs.folder / "in/a.mkv", (16, 17000), 3, "ffv1")
    for flags in ("", "--resume"):
        files = runs.ours(f"--source in --save-table {flags}", status=1)
        assert [name for name in files if name.endswith(".mp4")] == ["exp/z.mp4"]
        wide, other = Record(Path("ours/exp")).finished.values()
        assert (wide.status, wide.frames, other.status) == ("damaged", 3, "done")
        assert wide.cause.startswith("its video is not saved: the encoder 'libx264' cannot make 17000x16")


def test_a_pause_of_a_day(runs):
    times = [0, 1, 2, 864_000, 864_001, 864_002]
    runs.ours(f"--source {corpus.video(runs.folder / 'v.mkv', count=6, rate=10, times=times, options={'bf': '0'})}")
    assert times_of("ours/exp/v.mp4") == [tenths / 10 for tenths in times]


@pytest.mark.parametrize(("degrees", "shape"), [(0, Fraction(16, 9)), (90, Fraction(9, 16))])
def test_pixels_that_are_not_square(runs, degrees, shape):
    tags = {"sample_aspect_ratio": Fraction(2)}
    path = corpus.video(runs.folder / "v.mov", (180, 160), 2, tags=tags, matrix=degrees and (degrees, False))
    runs.ours(f"--source {path}")
    with av.open("ours/exp/v.mp4") as container:
        ratio = container.streams.video[0].display_aspect_ratio
        assert Fraction(ratio.numerator, ratio.denominator) == shape


def test_camera_folders_keep_their_results_apart(runs, source):
    put(source, wider=["in/cam1/0001.mp4"], turned=["in/cam2/0001.mp4"])
    files = runs.ours(f"--source in/** {EVERYTHING}")
    for camera, count in (("cam1", 4), ("cam2", 6)):
        alone = runs.theirs(f"--source in/{camera} --name {camera} --save-txt --nosave --max-det 3")
        labels = {name.rpartition("/")[2]: data for name, data in alone.items() if f"{camera}/labels/" in name}
        assert labels == {name.rpartition("/")[2]: data for name, data in files.items() if f"labels/{camera}/" in name}
        assert len(reference.frames(f"ours/exp/{camera}/0001.mp4")) == count
    assert {row[0] for row in rows_of(files, "predictions.csv")[1:]} == {"cam1/0001.mp4", "cam2/0001.mp4"}


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ({"a": ["ours/exp/a.jpg"]}, "--source ours/exp"),
        ({"wider": ["ours/exp/v.mkv", "ours/exp/v.mp4"]}, "--source ours/exp/v.mkv"),
        ({"a": ["ours/exp/crops/class0/a.jpg"]}, "--source ours/exp/** --save-crop"),
    ],
)
def test_sources_are_never_overwritten(runs, source, capsys, names, flags):
    put(source, **names)
    before = contents(runs.folder / "ours")
    assert runs.ours(f"{flags} --exist-ok", status=2) == before
    assert "among the sources" in capsys.readouterr().err


def test_a_second_run_replaces_its_sources_results_and_no_others(runs, source):
    put(source, a=["in/a.jpg", "later/a.jpg"], b=["in/a2.jpg"], wider=["in/v.mkv"])
    first = comparable(runs.ours(f"--source in {EVERYTHING}"))
    assert comparable(runs.ours(f"--source in {EVERYTHING} --exist-ok")) == first
    fewer = comparable(runs.ours(f"--source in/v.mkv {EVERYTHING} --exist-ok --end 0.1 --max-det 1"))
    assert [name for name in fewer if "labels/v_" in name and name[-5] > "2"] == []
    assert sum(Path(name).name[0] == "v" for name in fewer if "crops/" in name) == 2
    runs.ours(f"--source in/a.jpg {EVERYTHING} --exist-ok")
    last = comparable(runs.ours(f"--source later {EVERYTHING} --exist-ok"))
    photos = {name: data for name, data in first.items() if Path(name).name[0] == "a"}
    assert photos.items() <= last.items()
    assert last["exp/labels/later/a.txt"] == first["exp/labels/a.txt"]
    assert len(rows_of(last)) == len(rows_of(fewer)) + first["exp/labels/a.txt"].count(b"\n")


def test_crops_go_past_9998_with_a_look_for_each(tmp_path, monkeypatch):
    looks, exists = [], os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: looks.append(path) or exists(path))
    source = Entry("/v.mp4", True)
    names = [name for _ in range(101) for name, _ in named_crops(tmp_path, [(source, "../dog", b"")] * 100)]
    assert names == ["crops/__/dog/v.jpg", *(f"crops/__/dog/v{number}.jpg" for number in range(2, 10_101))]
    assert len(looks) == len(names)


def test_a_url_with_a_query_is_downloaded_afresh(runs, source, capfd):
    put(source, wider=["site/v.mkv"], turned=["v.mkv"])
    server = servers.FileServer(runs.folder / "site", login="me:hunter2")
    try:
        # If YOLOv5's logger holds an earlier test's closed stream, Python prints the calling lines.
        url, query = server.root.replace("//", "//me:hunter2@"), "token=hunter3"
        files = runs.ours(f"--source {url}/v.mkv?{query} --save-table")
        runs.ours(f"--source {url}/gone.mkv?{query}", status=2)
    finally:
        server.close()
    assert len(reference.frames("ours/exp/v.mp4")) == 4
    assert rows_of(files)[1][0] == f"{server.root}/v.mkv"
    assert "hunter" not in str((files, shown := capfd.readouterr()))
    assert "404" in shown.err


def test_odd_names(runs, source):
    names = ["v" * 250 + ".mkv", "p" * 250 + ".jpg", os.fsdecode(b"caf\xe9 %d.mkv"), "=1+1.jpg", "raw.dng"]
    put(source, wider=[f"in/{name}" for name in names[::2][:2]], a=[f"in/{name}" for name in (names[1], *names[3:])])
    files = runs.ours(f"--source in {EVERYTHING}")
    assert {entry.status for entry in Record(Path("ours/exp")).finished.values()} == {"done"}
    assert sum(name.endswith(".mp4") for name in files) == 2
    assert sum(name.endswith(".txt") for name in files) == 11
    assert cv2.imread("ours/exp/raw.dng.png").shape == (427, 640, 3)
    assert b"\n'=1+1.jpg," in files["exp/predictions.csv"]


def test_the_table_of_a_span(runs, source, monkeypatch):
    make = command.Detector

    def with_formulas(*arguments, **settings):
        detector = make(*arguments, **settings)
        detector.names.update({kind: f"@{kind}" for kind in detector.names})
        return detector

    monkeypatch.setattr(command, "Detector", with_formulas)
    headings, *rows = rows_of(
        runs.ours(f"--source {source}/wide.mp4 --save-table --interval 0.1 --start 0.05 --end 0.25")
    )
    detector = make(runs.yolov5.weights(), 320, yolov5=runs.yolov5.root)
    assert headings == ["path", "frame", "time", "class", "name", "confidence", "x1", "y1", "x2", "y2"]
    assert rows == [
        [found.path, str(found.frame_number), f"{found.timestamp:.6f}", f"{kind:g}", f"'@{kind:g}"]
        + [f"{value:g}" for value in (score, *corners)]
        for found in detector(source / "wide.mp4")
        if found.frame_number in (3, 6)
        for *corners, score, kind in found.boxes.tolist()
    ]
    assert times_of("ours/exp/wide.mp4") == [0, 0.1]


def test_bad_files_stop_no_others(runs, source, capsys):
    put(source, a=["in/a.jpg", "in/c.jpg"], wider=["in/z.mkv"])
    Path("in/b.jpg").write_text("no picture")
    Path("in/junk.mp4").write_text("no video")
    Path("in/cut.mkv").write_bytes((source / "wider.mkv").read_bytes()[:-900])
    assert {"exp/a.jpg", "exp/c.jpg", "exp/cut.mp4", "exp/z.mp4"} <= set(runs.ours("--source in", status=1))
    assert "Sources: 3 done, 1 damaged, 2 skipped. Results" in capsys.readouterr().out
    entries = [json.loads(line) for line in Path("ours/exp/record.jsonl").read_text().splitlines()]
    entries = [entry for entry in entries if "path" in entry]
    assert [(entry["status"], entry["frames"], "cause" in entry) for entry in entries] == [
        ("done", 1, False), ("skipped", 0, True), ("done", 1, False),
        ("damaged", len(reference.frames("in/cut.mkv")), True), ("skipped", 0, True), ("done", 4, False),
    ]  # fmt: skip


def test_log_lines_leave_the_progress_bar_whole(runs, source, capfd):
    put(source, wider=["in/a.mkv", "in/z.mkv"])
    Path("in/junk.mp4").write_text("no video")
    runs.patch.setattr(command.log, "propagate", False)  # As without pytest, nothing else handles them.
    runs.ours("--source in --nosave", status=1)
    (line,) = (line for line in capfd.readouterr().err.split("\n") if "is skipped" in line)
    assert " frames" in line
    assert line.rpartition("\r")[2].startswith(os.path.abspath("in/junk.mp4"))


def test_the_progress_bar_does_not_fill_a_log(runs, source, capfd):
    put(source, wider=["in/a.mkv"])
    add = Writer.add
    runs.patch.setattr(Writer, "add", lambda *given: time.sleep(0.15) or add(*given))
    runs.ours("--source in --nosave")
    assert capfd.readouterr().err.count(" frames/s") == 1


def test_cameras_outlast_a_dead_one_and_each_other(runs, capsys):
    for name, count in (("left", 3), ("right", 7)):
        Path(name).mkdir()
        corpus.video(runs.folder / name / "stream1.mp4", (360, 640), count, seed=count % 4)
    dead = f"rtsp://me:hunter2@127.0.0.1:{servers.free_port()}/stream1"
    Path("all.streams").write_text(f"left/stream1.mp4\n{dead}\nright/stream1.mp4\n")
    runs.patch.delenv("DISPLAY", raising=False)
    ours = runs.ours("--source all.streams --save-txt --conf-thres 0.05", status=1)
    assert "2 done, 0 damaged, 1 skipped" in capsys.readouterr().out
    for name, count in (("left", 3), ("right", 7)):
        theirs = runs.theirs(f"--source {name} --name {name} --save-txt --nosave --conf-thres 0.05")
        expected = [theirs.get(f"{name}/labels/stream1_{number + 1}.txt") for number in range(count)]
        assert [ours.get(f"exp/labels/{name}/stream1_{number}.txt") for number in range(count)] == expected
        assert any(expected)
        assert len(reference.frames(*Path("ours/exp", name).glob("stream1_*Z.mp4"))) == count
    assert "hunter" not in str(ours)
    runs.ours(f"--source {dead}", status=2)


@pytest.mark.parametrize(("flags", "warnings"), [("", 1), ("--device cpu", 0)])
def test_it_says_when_it_finds_no_gpu(runs, source, caplog, flags, warnings):
    runs.patch.setattr("torch.cuda.is_available", lambda: False)
    runs.ours(f"--source {source / 'b.jpg'} --nosave {flags}")
    assert caplog.text.count("The CPU does all the work, because no CUDA device is available") == warnings


def test_a_server_without_a_display_tries_no_window(runs, source, caplog):
    runs.patch.delenv("DISPLAY", raising=False)
    runs.patch.setattr(runs.yolov5.module("utils.general"), "is_docker", lambda: False)
    runs.patch.setattr("cv2.imshow", lambda *_: pytest.fail("OpenCV would have aborted the process"))
    Path("file.streams").write_text(str(source / "wider.mkv"))
    runs.ours("--source file.streams --nosave --view-img")
    assert "cannot open a window" in caplog.text


def test_a_saved_video_keeps_its_times(runs, source):
    runs.ours(f"--source {source / 'wider.mkv'} --vid-stride 2 --video-codec mpeg4")
    assert times_of("ours/exp/wider.mp4") == [0, 0.167]
    Path("file.streams").write_text(str(source / "wider.mkv"))
    runs.patch.delenv("DISPLAY", raising=False)
    runs.ours("--source file.streams")
    assert times_of(*Path("ours/exp2").glob("wider_*Z.mp4")) == [0, 0.083, 0.167, 0.25]


def test_a_full_disk_stops_the_run_and_records_nothing_after_it(runs, capsys):
    (runs.folder / "ours/exp/labels").mkdir(parents=True)
    (runs.folder / "ours/exp/labels/a.txt").symlink_to("/dev/full")
    runs.patch.setattr(clearing.Leftovers, "of", lambda *_: [])
    files = runs.ours("--save-txt --exist-ok", status=2)
    assert f"{os.strerror(errno.ENOSPC)}: '{runs.folder}/ours/exp/labels/a.txt'" in (shown := capsys.readouterr()).err
    assert "0 done, 0 damaged, 0 skipped, 7 unfinished. It ended with an error" in shown.out
    assert sorted(files) == ["exp", "exp/labels", "exp/record.jsonl"]
    assert not Record(runs.folder / "ours/exp").finished


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--weights notes.pt", "YOLOv5 cannot load"), ("--video-codec aac", "aac"), ("--source gone", "does not exist")],
)
def test_bad_input_leaves_nothing(runs, capsys, flags, message):
    Path("notes.pt").write_text("no model")
    assert main(runs.command(flags)) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("ours").exists()


@pytest.mark.parametrize(
    ("stated_fps", "arrivals", "lasts"),
    [
        (10, [1.0] * 10 + [1.1 + n / 10 for n in range(50)], 5.9),
        (30, [n / 10 for n in range(60)], 5.9),
        (10, [n / 10 + 100 * (n > 29) for n in range(60)], 105.9),
    ],
    ids=["a burst at the start", "a false rate", "an outage"],
)
def test_a_cameras_video_lasts_as_long_as_its_scene(stated_fps, arrivals, lasts):
    pace = Pace(is_recording=False)
    times = [pace.seconds_of(number, at, stated_fps) for number, at in enumerate(arrivals)]
    assert round(times[-1] - times[0], 6) == lasts
