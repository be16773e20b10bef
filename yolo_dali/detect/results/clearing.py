"""Removes what an earlier run has left of the sources that are about to be done, and never a source."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from yolo_dali.detect.results.names import NUMBERED, Saves, Source
from yolo_dali.detect.results.record import Entry, Record


def earlier_results(
    folder: Path, pending: Sequence[Source], saves: Saves, record: Record, classes: Collection[str]
) -> list[str]:
    """Relative to the folder, in an order in which a removal that breaks off can be taken up again."""
    redone = {source.path for source in pending}
    others = [entry for entry in record.entries.values() if entry.path not in redone]
    present = {
        os.path.relpath(os.path.join(parent, name), folder) for parent, _, names in os.walk(folder) for name in names
    }
    found = [source.picture for source in pending if saves.pictures]
    if saves.labels:
        found += _labels(pending, present - {source_of(entry).label(None) for entry in others if not entry.is_video})
    if saves.crops:
        owned = {name for entry in others for name in _recorded_crops(entry)}
        kinds = [kind for kind in classes if os.path.isdir(folder / os.path.dirname(Source("a", False).crop(kind, 1)))]
        for source in pending:
            found += _recorded_crops(record.entries[source.path]) if source.path in record.entries else ()
            for kind in kinds:  # A run that was cut short has recorded none.
                names = (source.crop(kind, number) for number in itertools.count(1))
                found += itertools.takewhile(present.__contains__, names)
        found = [name for name in found if name not in owned]
    return [name for name in dict.fromkeys(found) if name in present][::-1]


def refuse_sources(doomed: Sequence[Path], files: Collection[str], results: Collection[Path]) -> None:
    """Also what lies beside a source and is none of our `results`: a.mkv's video would replace an unread a.mp4."""
    originals = set(map(_identity, files if doomed else ())) - {None}
    homes = set(map(_identity, {os.path.dirname(file) for file in files})) - {None}
    for path in doomed:
        is_a_neighbour = path.suffix != ".txt" and path not in results and _identity(path.parent) in homes
        if is_a_neighbour or _identity(path) in originals:
            raise ValueError(f"the results would replace {path}, among the sources; give another --project or --name")


def _labels(pending: Sequence[Source], present: set[str]) -> Iterator[str]:
    by_video = defaultdict(list)
    for name in present:
        if name.endswith(".txt") and (numbered := NUMBERED.fullmatch(name[:-4])):
            by_video[f"{numbered[1]}.txt"].append(name)
    for source in pending:
        yield from by_video[source.label(None)] if source.is_video else [source.label(None)]


def _recorded_crops(entry: Entry) -> Iterator[str]:
    source = source_of(entry)
    for kind, spans in entry.crops.items():
        yield from (source.crop(kind, number) for first, last in spans for number in range(first, last + 1))


def source_of(entry: Entry) -> Source:
    return Source(entry.path, entry.is_video, entry.folder, entry.stem)


def _identity(path: str | Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
