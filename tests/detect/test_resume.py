"""A run that is stopped or killed, and taken up again."""

import itertools
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from parity import reference
from parity.test_detect import contents
from tests.detect.test_results import EVERYTHING, put
from tests.live.servers import free_port
from tests.support import eventually
from yolo_dali.cli import samples
from yolo_dali.detect import command
from yolo_dali.detect.results import files, writer
from yolo_dali.detect.results.record import Entry, Record

FLAGS = f"--source in/** {EVERYTHING} --vid-stride 2"


@pytest.fixture
def archive(runs, source):
    put(source, a=["in/1/a.jpg", "in/1/a2.jpg"], b=["in/2/a.jpg"], wider=["in/1/v.mkv", "in/2/v.mkv", "in/2/w.mkv"])


def results(found):
    return {name: data for name, data in found.items() if not name.endswith(".jsonl")}


class Killed(BaseException):
    pass


def test_a_break_at_any_write_is_mended(runs, archive, monkeypatch, capsys):
    monkeypatch.setattr(writer, "DRAWN_STILLS", 2)
    unbroken, write, append = runs.ours(FLAGS), files.write, files.append_lines
    entries = Record(Path("ours/exp")).finished
    for breaking in itertools.count(0, 2):
        shutil.rmtree("ours")
        calls = itertools.count()

        def halved(work, *given, calls=calls, breaking=breaking):
            """Writes the first half of the files, or of the lines."""
            if next(calls) < breaking:
                return work(*given)
            *_, last = given[: 1 + (work is append)]
            work(*given[: work is append], last[: len(last) // 2], *given[2:])
            raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(files, "write", lambda *given, halved=halved: halved(write, *given))
            for module in ("record", "tables"):
                patch.setattr(
                    f"yolo_dali.detect.results.{module}.append_lines", lambda *given, h=halved: h(append, *given)
                )
            try:
                runs.ours(FLAGS)
                break
            except Killed:
                pass
        assert results(runs.ours(f"{FLAGS} --resume")) == results(unbroken)
        assert Record(Path("ours/exp")).finished == entries
        assert "6 done" in capsys.readouterr().out.splitlines()[-1]
    assert breaking > 12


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
    assert list(record.entries.values()) == [
        Entry("/in/a.jpg", "done", 1, False, stamp=[9000, 1700000000000000000], stem="a.jpg"),
        Entry("/in/cam1/0001.mp4", "damaged", 70, True, "cut off or damaged at frame 70", [80000, 1700000001000000000],
              "cam1/", crops={"person": [[1, 11], [13, 20]]}),
        Entry("/in/b.jpg", "skipped", 0, False, "permission denied"),
    ]  # fmt: skip
    (tmp_path / "record.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(ValueError, match="later yolo_dali"):
        Record(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_whole_files(runs, source, number, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the child would ignore it too.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    samples.write_looped(runs.folder / "long.mp4", source / "wide.mp4", 5000 if torch.cuda.is_available() else 500)
    flags = runs.command(f"--source {runs.folder / 'long.mp4'} --save-txt --conf-thres 0.01 --max-det 2 --imgsz 96")
    labels, pipes = runs.folder / "ours/exp/labels", {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(**runs.yolov5.command("-m", "yolo_dali", *flags), **pipes) as process:
        eventually(lambda: process.poll() is not None or (labels / "long_130.txt").exists(), 200)
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
    saved = len(reference.frames(labels.parent / "long.mp4"))
    assert not Record(labels.parent).entries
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
    alone = runs.ours(flags := FLAGS.replace("in/", f"{runs.folder}/in/"), status=1)
    record = Path("ours/exp/record.jsonl")
    record.write_bytes(b"".join(record.read_bytes().splitlines(keepends=True)[:3]))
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
