"""A run that is stopped or killed, and taken up again."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from benchmarks.clips import write_looped
from harness import reference
from harness.detect_runs import contents
from tests.detect.test_results import EVERYTHING, put
from tests.live.servers import free_port
from tests.support import eventually
from yolo_dali.cli import detect as command
from yolo_dali.cli.main import main
from yolo_dali.detect import yolov5 as yolov5_finder
from yolo_dali.detect.results import writer
from yolo_dali.detect.results.folder import PlanFile
from yolo_dali.detect.results.record import Record

FLAGS = f"--source in/** {EVERYTHING} --vid-stride 2"


@pytest.fixture
def archive(runs, source):
    put(source, a=["in/1/a.jpg", "in/1/a2.jpg"], b=["in/2/a.jpg"], wider=["in/1/v.mkv", "in/2/v.mkv", "in/2/w.mkv"])


def results(found):
    return {name: data for name, data in found.items() if not name.endswith(".jsonl")}


def test_only_what_is_missing_or_has_changed_is_done_again(runs, archive, source, capsys):
    runs.ours(FLAGS)
    put(source, turned=["in/2/w.mkv"], b=["in/2/new.jpg"])
    resumed = runs.ours(f"{FLAGS} --resume {runs.folder}/ours/exp")
    assert capsys.readouterr().out.splitlines()[-1].startswith("4 frames")
    shutil.rmtree("ours")
    assert results(runs.ours(FLAGS)) == results(resumed)


def test_other_settings_and_folders_are_refused(runs, source, capsys):
    before = runs.ours(flags := f"--source {source}/a.jpg --save-txt")
    assert runs.ours(f"{flags} --resume --conf-thres 0.3", status=2) == before
    assert "--conf-thres was 0.25, not 0.3" in capsys.readouterr().err
    runs.ours(f"{flags} --resume {source}", status=2)
    assert "no run to resume" in capsys.readouterr().err


def test_the_first_version_of_the_record(tmp_path):
    shutil.copy(Path(__file__).with_name("record-1.jsonl"), tmp_path / "record.jsonl")
    record = Record(tmp_path)
    assert (record.settings["imgsz"], list(record.finished)) == ([640, 640], ["/in/cam1/0001.mp4", "/in/b.jpg"])
    photo, video, skipped = record.entries.values()
    assert (photo.label(None), photo.frames, photo.stamp) == ("labels/a.jpg.txt", 1, [9000, 1700000000000000000])
    assert (video.picture, video.status, video.crops) == ("cam1/0001.mp4", "damaged", {"person": [[1, 11], [13, 20]]})
    assert (skipped.status, skipped.cause) == ("skipped", "permission denied")
    (tmp_path / "record.jsonl").write_text('{"version": 3}\n')
    with pytest.raises(ValueError, match="later yolo_dali"):
        Record(tmp_path)


def test_the_second_version_of_the_record(tmp_path):
    shutil.copy(Path(__file__).with_name("record-2.jsonl"), tmp_path / "record.jsonl")
    record = Record(tmp_path)
    assert (list(record.finished), list(record.halves), record.root) == (["/in/A/1.jpg"], ["/in/B/v.mp4"], "in/")
    photo, _, camera = record.entries.values()
    assert (photo.label(None), photo.width, photo.height, photo.boxes) == ("labels/A/1.txt", 640, 480, 2)
    assert (camera.is_camera, camera.next_frame, record.sizes) == (True, 10000, {"door": [(0, 1920, 1080)]})


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_folder_of_the_first_version_resumes(runs, source, is_killed):
    """That version mirrored only the sources that clashed, and recorded only those that were complete."""
    put(source, a=["in/A/1.jpg", "in/B/1.jpg", "in/B/9.jpg"], wider=["in/B/v.mkv"])
    now = runs.ours(flags := "--source in/** --save-txt --save-csv --max-det 3")
    run, *sources = (json.loads(line) for line in now["exp/record.jsonl"].splitlines() if b'"begun"' not in line)
    settings = {name: value for name, value in run["settings"].items() if name not in ("save_json", "keep_folders")}
    lines = [{key: value for key, value in line.items() if key not in ("boxes", "width", "height")} for line in sources]
    for line in lines[2:]:
        del line["folder"]
    lines = [{"version": 1, "settings": settings}, *lines[: -1 if is_killed else None]]
    Path("ours/exp/record.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for path in [*Path("ours/exp").rglob("B/9.*"), *Path("ours/exp").rglob("B/v*")]:
        path.rename(path.parent.parent / path.name)
    table = Path("ours/exp/predictions.csv")
    table.write_bytes(table.read_bytes().replace(b"B/9", b"9").replace(b"B/v", b"v"))
    old = results(contents(runs.folder / "ours"))

    resumed = results(runs.ours(f"{flags} --resume"))
    moved = {name.replace("/v", "/B/v"): data and data.replace(b"\nv.mkv", b"\nB/v.mkv") for name, data in old.items()}
    assert resumed == (moved if is_killed else old)
    assert {"exp/9.jpg", "exp/labels/9.txt"} <= set(resumed)
    assert (Record(Path("ours/exp")).version, len(Record(Path("ours/exp")).finished)) == (2, 4)


def test_other_default_weights_are_refused(runs, source, capsys):
    library = yolov5_finder.load(runs.yolov5.root)
    library.default = {"weights": runs.folder / "default.pt"}.get
    runs.patch.setattr(yolov5_finder, "load", lambda folder: library)
    words = runs.command(f"--source {source}/a.jpg --save-txt --resume")
    del words[words.index("--weights") : words.index("--weights") + 2]
    shutil.copy(runs.yolov5.weights(), "default.pt")
    assert main(words) == main(words) == 0
    torch.save(torch.load("default.pt", weights_only=False) | {"epoch": 2}, "default.pt")
    assert main(words) == 2
    assert "--weights was ['default.pt " in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--resume", "--exist-ok"])
def test_its_own_outputs_are_never_sources(runs, source, flag):
    put(source, a=["ours/a.jpg"], wider=["ours/z.mkv"])
    first = runs.ours(flags := f"--source ours/** {EVERYTHING} --vid-stride 2")
    assert results(runs.ours(f"{flags} {flag}")) == results(first)
    assert len(Record(Path("ours/exp")).entries) == 2


def test_a_link_to_its_own_outputs_adds_no_sources(runs, archive):
    first = runs.ours(FLAGS)
    Path("in/latest").symlink_to(Path("ours/exp").absolute())
    assert results(runs.ours(f"{FLAGS} --resume")) == results(first)


@pytest.mark.parametrize("table", ["detections.csv", "predictions.csv"])
def test_a_table_that_was_moved_away_is_made_again(runs, archive, table):
    first = runs.ours(flags := f"{FLAGS} --save-json")
    Path("ours/exp", table).unlink()
    assert results(runs.ours(f"{flags} --resume")) == results(first)


def test_finished_sources_that_are_gone_are_told_of_and_keep_their_results(runs, archive, caplog):
    first = runs.ours(FLAGS)
    Path("in/1/a2.jpg").unlink()
    assert results(runs.ours(f"{FLAGS} --resume")) == results(first)
    assert f"such as {Path('in/1/a2.jpg').absolute()}; their results stay" in caplog.text


def test_a_later_run_keeps_the_json_in_step_with_the_table(runs, source):
    put(source, a=["in/a.jpg"])
    first = runs.ours("--source in --nosave --save-json")
    later = runs.ours("--source in --nosave --save-table --max-det 0 --exist-ok")
    counts = [len(json.loads(files["exp/detections.json"])["annotations"]) for files in (first, later)]
    assert counts[0] > counts[1] == 0


def test_a_repaired_source_begins_without_its_old_cause(runs, source):
    put(source, a=["in/a.jpg"])
    Path("in/b.jpg").write_text("no photo")
    runs.ours("--source in --nosave", status=1)
    shutil.copy("in/a.jpg", "in/b.jpg")
    assert runs.ours("--source in --nosave --resume")["exp/record.jsonl"].count(b'"cause"') == 1


def test_a_second_run_at_once_is_refused(runs, archive, monkeypatch, capsys):
    unbroken, add, statuses = runs.ours(FLAGS), writer.Writer.add, []
    shutil.rmtree("ours")

    def with_a_rival(*given):
        monkeypatch.setattr(writer.Writer, "add", add)
        statuses.extend(main(runs.command(f"{FLAGS} {flag}")) for flag in ("--resume", "--exist-ok"))
        add(*given)

    monkeypatch.setattr(writer.Writer, "add", with_a_rival)
    assert results(runs.ours(FLAGS)) == results(unbroken)
    assert statuses == [2, 2]
    assert "another run is at work in" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_whole_files(runs, source, number, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the child would ignore it too.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    write_looped(runs.folder / "long.mp4", source / "wide.mp4", 5000 if torch.cuda.is_available() else 500)
    flags = runs.command(f"--source {runs.folder / 'long.mp4'} --save-txt --conf-thres 0.01 --max-det 2 --imgsz 96")
    labels, pipes = runs.folder / "ours/exp/labels", {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(**runs.yolov5.command("-m", "yolo_dali", *flags), **pipes) as process:
        eventually(lambda: process.poll() is not None or (labels / "long_130.txt").exists(), 200)
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
    saved = len(reference.frames(labels.parent / "long.mp4"))
    assert not Record(labels.parent).finished
    PlanFile(labels.parent).close()  # No lock is left.
    if number == signal.SIGKILL:
        assert saved >= 60
        return
    assert process.returncode == 128 + number
    assert f"1 unfinished. It was stopped by {number.name}" in output
    assert saved == len(list(labels.iterdir())) == int(output.splitlines()[-1].split()[0])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize(("owner", "step"), [(command, "Detector"), (writer.Writer, "add")], ids=["start", "frame"])
def test_the_status_names_the_signal(runs, archive, monkeypatch, number, owner, step):
    work = getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda *given, **named: signal.raise_signal(number) or work(*given, **named))
    written = runs.ours(FLAGS, status=128 + number)
    assert [name for name in written if name.endswith(".txt")] == ["exp/labels/1/a.txt"] * (step == "add")


def test_two_ranks_resume_one_folder_past_a_bad_file(runs, archive):
    Path("in/1/0.jpg").write_text("no picture")
    alone = runs.ours(flags := f"{FLAGS} --save-json".replace("in/", f"{runs.folder}/in/"), status=1)
    record = Path("ours/exp/record.jsonl")
    record.write_bytes(b"".join(record.read_bytes().splitlines(keepends=True)[:7]))
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    runs.patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The CPU's sums depend on it.
    words = [*launcher, f"--master-port={free_port()}", "-m", "yolo_dali", *runs.command(f"{flags} --resume")]
    done = subprocess.run(**runs.yolov5.command(*words), capture_output=True, text=True, timeout=250)
    assert done.returncode == 1
    assert results(contents(runs.folder / "ours")) == results(alone), done.stderr
    assert sorted(line[:7] for line in done.stdout.splitlines() if " frames and " in line and ": 0 " not in line) == [
        "Rank 0:",
        "Rank 1:",
    ]
