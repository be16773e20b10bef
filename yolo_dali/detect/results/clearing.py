"""Finds what earlier runs have left of some sources, so that it can be removed. It never lists a source."""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from yolo_dali.detect.results.names import NUMBERED, NamedSource, Saves, plain_folder, without_digits
from yolo_dali.detect.results.record import Entry, Record
from yolo_dali.sources.finding import folder_resolver

CAMERA_VIDEO = re.compile(r"(.*)_\d{8}T\d{6}Z\.mp4", re.DOTALL)

Stale = tuple[Entry, Saves]  # This pairs a source with the kinds of its results that have to go.


class Leftovers:
    """Knows all the files in a results folder. A file that belongs to a `kept` source is never stale."""

    def __init__(self, folder: Path, kept: Sequence[Entry], classes: Collection[str]) -> None:
        self._folder, self._kept = folder, kept
        self._present: set[str] = set()
        self._frame_labels: dict[str, list[str]] = defaultdict(list)  # The key is the label without a frame's number.
        for parent, _, names in os.walk(folder):
            prefix = "" if parent == str(folder) else f"{os.path.relpath(parent, folder)}/"
            self._present.update(prefix + name for name in names)
        for name in self._present:
            if name.endswith(".txt") and (numbered := NUMBERED.fullmatch(name[:-4])):
                self._frame_labels[f"{numbered[1]}.txt"].append(name)
        self._kinds = [kind for kind in classes if (folder / "crops" / plain_folder(kind)).is_dir()]

    def of(self, stale: Iterable[Stale]) -> list[str]:
        """Returns the stale files' relative paths, in an order in which a removal that breaks off can be resumed."""
        names = dict.fromkeys(name for each in stale for name in self._names(*each) if name in self._present)
        if not names:
            return []
        owned = {name for entry in self._kept for name in self._owned_by(entry)}
        cameras = {entry.crop(kind, 1)[:-4] for entry in self._kept if entry.is_camera for kind in self._kinds}
        return [name for name in reversed(names) if name not in owned and cameras.isdisjoint(without_digits(name[:-4]))]

    def remove(self, names: Iterable[str], stale: Iterable[Stale]) -> None:
        """Removes the files, and the folders that the stale sources leave empty."""
        for name in names:
            (self._folder / name).unlink()
        for subfolder in {source.folder for source, _ in stale}:
            for kind_folder in ("", "labels/", *(f"crops/{plain_folder(kind)}" for kind in self._kinds)):
                inner = Path(kind_folder, subfolder)
                for each in (inner, *inner.parents):
                    with contextlib.suppress(OSError):
                        if each not in (Path(), Path("labels")):
                            (self._folder / each).rmdir()

    def _names(self, source: Entry, saves: Saves) -> Iterator[str]:
        if saves.pictures:
            yield from _pictures(source)
        if saves.labels:
            yield from self._labels(source)
        if saves.crops:
            yield from _recorded_crops(source)
            for kind in self._kinds:  # A run that was cut short has recorded none.
                numbered = (source.crop(kind, number) for number in itertools.count(1))
                yield from itertools.takewhile(self._present.__contains__, numbered)

    def _owned_by(self, entry: Entry) -> Iterator[str]:
        yield from (entry.picture, *self._labels(entry))
        yield from () if entry.is_camera else _recorded_crops(entry)

    def _labels(self, source: NamedSource) -> list[str]:
        return self._frame_labels.get(source.label(None), []) if source.is_video else [source.label(None)]


def under_old_names(source: NamedSource) -> Iterator[Entry]:
    """Yields each name that version 1, which recorded only complete sources, may have given to an unfinished one."""
    parts = source.parent.split("/")
    for first, stem in itertools.product(range(len(parts)), (source.stem, source.own_stem, source.name)):
        yield Entry(source.path, source.is_video, "/".join(parts[first:]), stem)


def own_outputs(folder: Path, files: Sequence[str], record: Record) -> set[str]:
    """Picks out the files that earlier runs in this folder have written."""
    prefix = os.path.join(os.path.realpath(folder), "")
    unknown = [] if record.settings is None else [file for file in files if file not in record.entries]
    paths = zip(unknown, map(folder_resolver(), unknown), strict=True)  # `**` follows links.
    inside = {file: path[len(prefix) :] for file, path in paths if path.startswith(prefix)}
    if not inside or record.settings is None:
        return set()
    written = {name for entry in record.entries.values() for name in _pictures(entry)}
    cameras = {entry.folder + entry.stem for entry in record.entries.values() if entry.is_camera}
    if record.version == 1:
        for file, is_video in itertools.product(files, (False, True)):
            if not file.startswith(prefix):
                written.update(old.picture for old in under_old_names(NamedSource(file, is_video)))
    has_crops = Saves.of(record.settings).crops or any(entry.crops for entry in record.entries.values())
    written.update(name for name in inside.values() if has_crops and name.startswith("crops/"))
    return {file for file, name in inside.items() if name in written or CAMERA_VIDEO.sub(r"\1", name) in cameras}


def refuse_sources(folder: Path, doomed: Sequence[str], files: Collection[str], ours: Collection[str]) -> None:
    """Raises if a doomed file is a source, or lies beside one and is not `ours`, as an unread a.mp4 beside a.mkv."""
    if not doomed:
        return
    originals = set(map(_identity, files)) - {None}
    homes = set(map(_identity, {os.path.dirname(file) for file in files})) - {None}
    for name in doomed:
        path = folder / name
        is_a_neighbour = path.suffix != ".txt" and name not in ours and _identity(path.parent) in homes
        if is_a_neighbour or _identity(path) in originals:
            raise ValueError(f"the results would replace {path}, among the sources; give another --project or --name")


def _pictures(source: NamedSource) -> list[str]:
    """Lists the names that a source's picture may have. One that OpenCV cannot write, such as a DNG, is a PNG."""
    return [source.picture, *[f"{source.picture}.png"] * source.picture.lower().endswith((".dng", ".mpo", ".pfm"))]


def _recorded_crops(entry: Entry) -> Iterator[str]:
    for kind, spans in (entry.crops or {}).items():
        yield from (entry.crop(kind, number) for first, last in spans for number in range(first, last + 1))


def _identity(path: str | Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
