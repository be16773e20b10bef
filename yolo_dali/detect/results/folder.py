"""The output folder of one run: locks it, and plans every name and every rank's share before the first frame."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import zlib
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yolo_dali.detect.results import clearing, names, record
from yolo_dali.detect.results.names import NUMBERED, Saves
from yolo_dali.detect.results.record import Entry, Record
from yolo_dali.detect.results.tables import COCO_NAME, DETECTIONS, tables_of, write_coco
from yolo_dali.runtime.errors import Unreadable
from yolo_dali.runtime.logs import log
from yolo_dali.sources.redaction import without_secrets

PLAN_NAME = "plan.jsonl"
SETTINGS = """imgsz conf_thres iou_thres max_det classes agnostic_nms augment half dnn vid_stride interval start end
    nosave save_txt save_conf save_format save_csv save_table save_json save_crop line_thickness hide_labels hide_conf
    keep_folders video_codec"""


class Task(NamedTuple):
    """`is_first_video` decides which frames a stride takes, as it does in YOLOv5."""

    entry: Entry
    rank: int = 0
    is_first_video: bool = False


class PlanFile:
    """Lists each source to be done, its names and its rank. The first rank makes it, and the others join it.

    It is also the folder's lock, which the system frees if the process is killed.
    """

    def __init__(self, folder: Path, joins: bool = False) -> None:
        self._path = folder / PLAN_NAME
        while True:
            self._file = open(self._path, "r+" if joins else "a+", encoding="ascii")  # noqa: SIM115
            if not self._lock(fcntl.LOCK_SH if joins else fcntl.LOCK_EX):
                self._file.close()
                raise ValueError(f"another run is at work in {folder}; wait for it to end, or give another --name")
            with contextlib.suppress(FileNotFoundError):  # A run that has just ended may have removed the file.
                if os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path)):
                    return
            self._file.close()

    def write(self, tasks: Iterable[Task]) -> None:
        """Writes the plan, and then shares the lock so that the other ranks may join."""
        self._file.truncate(0)
        self._file.writelines(json.dumps([rank, is_first, entry.line()]) + "\n" for entry, rank, is_first in tasks)
        self._file.flush()
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def tasks_of(self, rank: int) -> list[Task]:
        self._file.seek(0)
        own = (json.loads(line) for line in self._file if line.startswith(f"[{rank},"))
        return [Task(Entry.of(fields), rank, is_first_video) for _, is_first_video, fields in own]

    def close(self) -> None:
        """Unlocks the folder. The last rank to leave also removes the plan."""
        if not self._file.closed:
            with contextlib.suppress(OSError), self._file:  # On a full disk, closing fails as the write did.
                if self._lock(fcntl.LOCK_EX):
                    self._path.unlink()

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def settings_of(options: Namespace, device_type: str) -> dict[str, Any]:
    """Returns all the settings that decide the results. A resumed run must have the same."""
    source = str(options.source)
    return {
        "source": without_secrets(source) if "://" in source else os.path.abspath(source),
        "weights": list(map(_fingerprint, options.weights)),
        "data": options.data and _fingerprint(options.data),
        "device": device_type,
        **{name: getattr(options, name) for name in SETTINGS.split()},
    }


class Folder:
    """The first rank's hold on the folder. If `prepare` refuses, nothing has changed.

    A kill at any point leaves a folder that can be resumed.
    """

    def __init__(self, path: Path, settings: dict[str, Any], resumes: bool, classes: Mapping[int, str]) -> None:
        self.path, self.saves, self._settings, self._classes = path, Saves.of(settings), settings, classes
        self.earlier_statuses: list[str] = []  # These belong to the sources that a resumed run passes over.
        self.cameras_down: set[str] = set()  # An earlier run has recorded their outage, and no return.
        self._resumes, self._order, self._needs_sorting = resumes, list[Entry](), False
        path.mkdir(parents=True, exist_ok=True)
        self.plan_file = PlanFile(path)
        self._lacks_a_table = not all((path / table.name).exists() for table in tables_of(self.saves))
        self._writes_coco = settings["save_json"] or (self.saves.detections and (path / COCO_NAME).exists())

    def prepare(self, sources: Sequence[Entry], ranks: int = 1) -> list[Task]:
        """Plans the files or cameras, and clears the way for them. A file's entry must have its `stamp`."""
        past = self._past()
        if own := clearing.own_outputs(self.path, [source.path for source in sources], past):
            sources = [source for source in sources if source.path not in own]
            if not sources:
                raise Unreadable(f"the source names nothing but the results in {self.path}")
        pending = [source for source in sources if self._is_pending(source, past)]
        listed = {source.path for source in pending}
        gone = [past.entries[path] for path in past.halves if path not in listed]
        earlier = {path: entry for path, entry in past.entries.items() if path in listed or path not in past.halves}
        root = names.give_names(pending, earlier, self.saves, self._settings["keep_folders"], past.root)
        first_video = next((source.path for source in sources if source.is_video), None)
        first_video = (past.first_video or first_video) if self._resumes else first_video
        run_line = record.run_line(self._settings, root, first_video, self._resumes)

        self._order = [source if source.path in listed else past.finished[source.path] for source in sources]
        self.earlier_statuses, self.cameras_down = [entry.status for entry in self._order if entry.status], past.down
        if self._resumes and (unlisted := past.finished.keys() - {source.path for source in sources}):
            log.warning("%d finished sources are gone, such as %s; their results stay", len(unlisted), min(unlisted))
        self._needs_sorting = ranks > 1 or bool(self._resumes and pending and not pending[0].is_camera)
        self._clear([source for source in pending if not source.is_camera], gone, past, run_line)
        self._carry_over(pending, past)
        if self.saves.detections:
            DETECTIONS.append(self.path, b"")
        if self.saves.labels:
            (self.path / "labels").mkdir(exist_ok=True)
        shares = zip(pending, names.ranks_of(pending, ranks, self.saves), strict=True)
        tasks = [Task(source, rank, source.path == first_video) for source, rank in shares]
        self.plan_file.write(tasks)
        return tasks

    def complete(self) -> None:
        """Puts the tables in an unbroken run's order, and writes detections.json. All ranks must have ended."""
        for table in tables_of(self.saves) if self._needs_sorting else ():
            table.tidy(self.path, self._order)
        if self._writes_coco:
            write_coco(self.path, Record(self.path), self._classes)

    def _past(self) -> Record:
        past = Record(self.path)
        if self._resumes and past.settings is not None:
            past.require(self._settings)
        elif self._resumes and set(os.listdir(self.path)) - {record.NAME, PLAN_NAME}:
            raise ValueError(f"{self.path} has no {record.NAME}, and so no run to resume; --exist-ok writes into it")
        else:
            self._resumes = False
        return past

    def _is_pending(self, source: Entry, past: Record) -> bool:
        """Tells whether a source has to be done. A resumed run redoes one that was skipped, changed or lost rows."""
        if (known := past.entries.get(source.path)) and (known.stamp if source.is_camera else known.is_camera):
            raise ValueError(
                f"{self.path} has results of {source.path} from another kind of source; give another --name"
            )
        done = past.finished.get(source.path) if self._resumes and not source.is_camera else None
        has_lost_rows = bool(done and done.boxes and self._lacks_a_table)
        return not done or done.status == "skipped" or done.stamp != source.stamp or has_lost_rows

    def _clear(self, files: Sequence[Entry], gone: Sequence[Entry], past: Record, run_line: record.Line) -> None:
        """Removes the files' earlier results, and those of sources that were begun and are no longer listed."""
        redone = [past.entries[source.path] for source in files if source.path in past.entries]
        recorded = [(entry, past.halves.get(entry.path, self.saves)) for entry in (*gone, *redone)]
        stale: list[clearing.Stale] = []
        if (files or gone) and set(os.listdir(self.path)) != {PLAN_NAME}:
            stale = [*recorded, *((source, self.saves) for source in files)]
        if past.version == 1 and self._resumes:
            stale += ((old, self.saves) for source in files for old in clearing.under_old_names(source))
        going = {entry.path for entry in (*gone, *redone)}
        kept = [entry for entry in past.entries.values() if entry.path not in going]
        leftovers = clearing.Leftovers(self.path, kept, self._classes.values()) if stale else None
        doomed = leftovers.of(stale) if leftovers else []
        ours = set(doomed if self._resumes or not leftovers else leftovers.of(recorded))
        clearing.refuse_sources(self.path, doomed, [entry.path for entry in self._order], ours)

        # A resumed run of version 1 stays one until its unrecorded leftovers are gone.
        is_changed = any(getattr(past, name) != run_line[name] for name in ("version", "root", "first_video"))
        begun = (dataclasses.replace(entry, status=None, cause="").line() for entry in redone if entry.status)
        record.add(self.path, itertools.chain([run_line] * (not self._resumes), begun))
        if self._writes_coco:
            (self.path / COCO_NAME).unlink(missing_ok=True)  # It is out of date until this run ends.
        if leftovers:
            leftovers.remove(doomed, stale)
            for table in tables_of(Saves(*[True] * len(Saves._fields))):
                dropped = {table.key_of(source) for source, saves in stale if table in tables_of(saves)}
                if dropped := dropped.difference(map(table.key_of, kept)):
                    table.tidy(self.path, dropped=dropped)
        record.add(self.path, ({"cleared": entry.path} for entry in gone))
        if self._resumes and is_changed:
            record.add(self.path, [run_line])

    def _carry_over(self, pending: Sequence[Entry], past: Record) -> None:
        """Hands a camera its earlier frame numbers, and a file the crops that this run does not replace."""
        for source in pending:
            if (known := past.entries.get(source.path)) and (source.is_camera or not self.saves.crops):
                source.crops, source.next_frame = known.crops, known.next_frame
                source.width, source.height = (known.width, known.height) if source.is_camera else (0, 0)
        if unrecorded := [source for source in pending if source.is_camera and not source.next_frame]:
            for source, number in _frames_on_disk(self.path, unrecorded):
                source.next_frame = max(source.next_frame, number + 1)


def _frames_on_disk(folder: Path, cameras: Sequence[Entry]) -> Iterator[tuple[Entry, int]]:
    """Yields the frame numbers that detect.py, or version 1 of the record, may have used for these cameras."""
    by_label = {camera.label(None)[:-4]: camera for camera in cameras}
    by_key = {DETECTIONS.cell_of(camera): camera for camera in cameras}
    for parent in {os.path.dirname(label) for label in by_label}:
        with contextlib.suppress(FileNotFoundError), os.scandir(folder / parent) as labels:
            for label in labels:
                if (numbered := NUMBERED.fullmatch(f"{parent}/{label.name[:-4]}")) and numbered[1] in by_label:
                    yield by_label[numbered[1]], int(numbered[2])
    yield from ((by_key[row[0]], int(row[1])) for row in DETECTIONS.rows(folder) if row[0] in by_key)


def _fingerprint(name: str | os.PathLike[str]) -> str:
    if not os.path.isfile(name):
        return without_secrets(os.fspath(name))
    return f"{os.path.basename(name)} {zlib.crc32(Path(name).read_bytes()):08x}"
