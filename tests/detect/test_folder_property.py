"""A folder is driven through kills, resumes, ranks and changes of its sources, and must end as an unbroken run's."""

import builtins
import contextlib
import csv
import itertools
import json
import os
import random
import shutil
from pathlib import Path

import cv2
import pytest

from harness import corpus
from harness.detect_runs import contents
from tests.detect import spots
from yolo_dali.cli import detect as command
from yolo_dali.cli.main import main
from yolo_dali.detect.results import files, record, tables, writer
from yolo_dali.detect.results.folder import PlanFile
from yolo_dali.detect.results.record import Record
from yolo_dali.encode import movie

FLAGS = "--source in/** --save-txt --save-crop --save-csv --save-json"
NAMES = ["a.jpg", "a.png", "a2.jpg", "a_1.jpg", "b.jpg", "c.jpg", "a.mkv", "a.mp4", "a2.mkv"]
PATHS = [f"in/{folder}{name}" for folder in ("", "A/", "A/B/") for name in NAMES]


class Killed(BaseException):
    pass


def add_source(path, seed):
    """Its spots are its own, so that results which are mixed up show."""
    rng = random.Random(f"{path} {seed}")
    count = rng.randrange(2, 5) if path.endswith(("mkv", "mp4")) else 1
    places = [
        [(8 * rng.randrange(8), 8 * rng.randrange(6), rng.randrange(2)) for _ in range(rng.randrange(3))]
        for _ in range(count)
    ]
    pictures = [spots.picture((48, 64), own) for own in places]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if count > 1:
        corpus.video(path, (48, 64), count, images=pictures)
    else:
        cv2.imwrite(path, pictures[0])


@contextlib.contextmanager
def killed_at(step, monkeypatch):
    """The change to the disk of this number is cut in half, and none is made after it."""
    steps = itertools.count()

    def guard(patch, owner, name, halved=None):
        work = getattr(owner, name)

        def guarded(*given, **named):
            if (number := next(steps)) < step:
                return work(*given, **named)
            if number == step and halved:
                halved(work, *given)
            raise Killed

        patch.setattr(owner, name, guarded)

    def half_of_the_lines(_, path, lines, headings=b""):
        with builtins.open(path, "ab") as file:
            file.write((whole := lines if file.tell() else headings + lines)[: len(whole) // 2])

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        guard(patch, files, "write", lambda write, named: write(named[: len(named) // 2]))
        for module in (record, tables):
            guard(patch, module, "append_lines", half_of_the_lines)
        for owner, name in ((Path, "unlink"), (Path, "replace"), (movie._File, "write"), (PlanFile, "write")):
            guard(patch, owner, name)
        yield


def run(runs, flags, ranks=1):
    """The later ranks start only once the first has done its share."""
    told = {}

    class Rank(command.Rank):
        indices = itertools.count()

        def __init__(self):
            self.count, self.index = ranks, next(self.indices)

        tell, hear = told.__setitem__, told.__getitem__

        def meet(self, stop):
            return self.index or [main(runs.command(flags)) for _ in range(1, ranks)] == [0] * (ranks - 1)

    with runs.patch.context() as patch:
        patch.setattr(command, "Rank", Rank)
        assert main(runs.command(flags)) == 0


def results_by_source(folder):
    """All that the folder has of each source, whatever its names. Nothing else may be in the folder."""
    left = {name: data for name, data in contents(folder).items() if data is not False and name != "record.jsonl"}
    assert not [path for path in folder.rglob("*/") if not os.listdir(path) and path.name != "labels"]
    rows, titles = (
        list(csv.reader(left.pop(name, b"").decode().splitlines()))[1:]
        for name in ("detections.csv", "predictions.csv")
    )
    dataset, results = json.loads(left.pop("detections.json")), {}
    for path, entry in Record(folder).entries.items():
        labels = [entry.label(number + 1) for number in range(entry.frames)] if entry.is_video else [entry.label(None)]
        crops = [
            entry.crop(kind, n)
            for kind, spans in (entry.crops or {}).items()
            for a, b in spans
            for n in range(a, b + 1)
        ]
        ids = [
            image["id"]
            for image in dataset["images"]
            if f"{dataset['info']['root']}/{image.get('video', image['file_name'])}" == path
        ]
        results[path] = {
            "entry": (entry.status, entry.frames, entry.boxes, entry.width, entry.height),
            "files": [left.pop(entry.picture), *map(left.pop, crops), *(left.pop(label, None) for label in labels)],
            "rows": [row for row in rows if row[0] == path],
            "predictions": [row[1:] for row in titles if row[0] == entry.title],
            "json": [[box["bbox"] for box in dataset["annotations"] if box["image_id"] == image] for image in ids],
        }
    assert not left
    assert len(rows) == len(titles) == len(dataset["annotations"]) == sum(len(own["rows"]) for own in results.values())
    return results


@pytest.fixture
def runs(spotting):
    spotting.patch.setattr(writer, "DRAWN_STILLS", 2)
    return spotting


def without_the_record(runs):
    return {name: data for name, data in contents(runs.folder / "ours").items() if not name.endswith("record.jsonl")}


@pytest.mark.parametrize("seed", range(12))
def test_any_history(runs, monkeypatch, seed):
    rng, versions = random.Random(seed), {}
    for path in rng.sample(PATHS[: len(NAMES) if seed % 3 else None], 6):
        add_source(path, versions.setdefault(path, 0))
    for step in range(1, 6):
        with killed_at(rng.randrange(40), monkeypatch):
            run(runs, f"{FLAGS} --resume", rng.choice([1, 1, 2, 3]))
        begun = [os.path.relpath(path) for path in Record(Path("ours/exp")).halves]
        present = [path for path in versions if os.path.exists(path)]
        if len(present) > 2 and rng.random() < 0.6:
            os.unlink(rng.choice([path for path in begun if path in present] or present))
        if rng.random() < 0.7:
            versions[path := rng.choice(PATHS)] = step  # A new source, or a changed one.
            add_source(path, step)
    run(runs, f"{FLAGS} --resume", rng.choice([1, 2]))
    actual = results_by_source(runs.folder / "ours/exp")
    assert {os.path.abspath(path) for path in versions if os.path.exists(path)} <= set(actual)

    # A source that was finished and then removed keeps its results, unless it had changed before it went.
    gone = {path for path in actual if not os.path.exists(path)}
    for path in map(os.path.relpath, gone):
        add_source(path, versions[path])
    run(runs, f"{FLAGS} --name unbroken")
    expected = results_by_source(runs.folder / "ours/unbroken")
    outdated = {path for path in gone if versions[os.path.relpath(path)] and actual[path] != expected[path]}
    assert {path: own for path, own in actual.items() if path not in outdated} == {
        path: own for path, own in expected.items() if path not in outdated
    }


def test_a_kill_at_each_step_ends_in_an_unbroken_runs_files(runs, monkeypatch):
    for path in ("in/a.jpg", "in/a2.jpg", "in/A/a.jpg", "in/a.mkv", "in/a.mp4"):
        add_source(path, 1)
    run(runs, flags := f"{FLAGS} --vid-stride 2")
    unbroken = without_the_record(runs)
    assert {"exp/a.mkv.mp4", "exp/a.mp4.mp4", "exp/A/a.jpg"} <= set(unbroken)
    for step in itertools.count():
        shutil.rmtree("ours")
        with killed_at(step, monkeypatch):
            run(runs, flags)
            break
        run(runs, f"{flags} --resume")
        assert without_the_record(runs) == unbroken, step
    assert step > 20


def test_a_rank_that_starts_late_does_its_share(runs):
    for name in ("a.jpg", "a.png", "a2.jpg", "b.jpg", "c.jpg"):
        add_source(f"in/{name}", 2)
    run(runs, FLAGS)
    alone = without_the_record(runs)
    shutil.rmtree("ours")
    run(runs, FLAGS, ranks=2)
    assert without_the_record(runs) == alone
    assert len(Record(Path("ours/exp")).finished) == 5


def test_the_half_of_a_source_that_is_gone_is_cleared(runs, monkeypatch):
    add_source("in/a.jpg", 0)
    corpus.video("in/v.mkv", (48, 64), images=[spots.picture((48, 64), [(8, 8, 0)])] * 70)
    with killed_at(20, monkeypatch):
        run(runs, FLAGS)
    assert Path("ours/exp/labels/v_1.txt").exists()
    os.rename("in/v.mkv", "in/w.mkv")
    run(runs, f"{FLAGS} --resume")
    resumed = without_the_record(runs)
    shutil.rmtree("ours")
    run(runs, FLAGS)
    assert resumed == without_the_record(runs)
