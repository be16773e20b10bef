"""Where each source's results go. They have detect.py's names, unless two sources would share one."""

from __future__ import annotations

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from yolo_dali.detect.results.record import Entry

MAX_STEM_BYTES = 243  # A name has 255, and "_1234567.txt" takes the rest.
NUMBERED = re.compile(r"(.*)_(0|[1-9]\d*)", re.DOTALL)


class Saves(NamedTuple):
    """The kinds of result that a run writes."""

    pictures: bool
    labels: bool
    crops: bool
    predictions: bool
    detections: bool


@dataclass(eq=False, slots=True)
class Source:
    """`path` is how it is shown. `folder` is empty or ends with a slash, and lies below that of each kind of result."""

    path: str
    is_video: bool
    folder: str = ""
    stem: str = ""

    def __post_init__(self) -> None:
        self.stem = self.stem or self.own_stem

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def own_stem(self) -> str:
        stem, _, suffix = self.name.rpartition(".")
        return stem if stem and suffix else self.name

    @property
    def parents(self) -> list[str]:
        return plain_parts(self.path.rstrip("/").rpartition("/")[0])

    @property
    def title(self) -> str:
        """Its name in predictions.csv."""
        return self.folder + self.name

    @property
    def picture(self) -> str:
        return f"{self.folder}{self.stem}.mp4" if self.is_video else self.title

    def label(self, number: int | None) -> str:
        return f"labels/{self.folder}{self.stem}{'' if number is None else f'_{number}'}.txt"

    def crop(self, kind: str, number: int) -> str:
        return f"crops/{'/'.join(plain_parts(kind))}/{self.folder}{self.stem}{number if number > 1 else ''}.jpg"


def plain_parts(path: str) -> list[str]:
    """None of them leads out of the folder."""
    return ["__" if part == ".." else part for part in path.split("/") if part not in ("", ".")]


def plan(sources: Sequence[Source], saves: Saves, recorded: Mapping[str, Entry]) -> None:
    """Gives the sources their folders and stems. Those that the record knows, in this run or not, keep theirs."""
    own = {source.path for source in sources}
    everyone = [*sources, *(Source(e.path, e.is_video) for e in recorded.values() if e.path not in own)]
    apart = {s for clash in _clashes(everyone, saves) if len({tuple(s.parents) for s in clash}) > 1 for s in clash}
    common = len(os.path.commonprefix([source.parents for source in apart]))  # noqa: RUF071  Of parts.
    for source in everyone:
        if entry := recorded.get(source.path):
            source.folder, source.stem = entry.folder, entry.stem or source.stem
        elif source in apart:
            source.folder = "".join(f"{part}/" for part in source.parents[common:])
    new = {source for source in sources if source.path not in recorded}
    if saves.labels or saves.crops or saves.pictures:
        for source in new:
            is_numbered = saves.crops or (source.is_video and saves.labels)
            source.stem = _shortened(source.stem, MAX_STEM_BYTES if is_numbered else 251)
    # Within one folder, crops are numbered on, and only the suffix tells the sources apart.
    for source in new.intersection(s for clash in _clashes(everyone, saves._replace(crops=False)) for s in clash):
        source.stem = _shortened(source.name, MAX_STEM_BYTES)
    for source in new.intersection(s for clash in _clashes(everyone, saves._replace(crops=False)) for s in clash):
        source.folder += f"{_digest(source.path)}/"


def shares(sources: Sequence[Source], count: int, saves: Saves) -> list[list[Source]]:
    """For each rank. The crops of a.jpg and a2.jpg are numbered around each other, so one rank has both."""
    families: dict[str, list[Source]] = defaultdict(list)
    stems = {source.folder + source.stem for source in sources}
    for source in sources:
        stem = source.folder + source.stem
        roots = (stem[:end] for end in range(len(stem.rstrip("0123456789")), len(stem) + 1))
        families[next(root for root in roots if root in stems) if saves.crops else source.path].append(source)
    ranks = {source: index % count for index, family in enumerate(families.values()) for source in family}
    return [[source for source in sources if ranks[source] == rank] for rank in range(count)]


def _clashes(sources: Sequence[Source], saves: Saves) -> Iterator[list[Source]]:
    claims: dict[tuple[str, str], list[Source]] = defaultdict(list)
    for source in sources:
        stem = source.folder + source.stem
        if saves.pictures:
            claims["picture", source.picture].append(source)
        if saves.labels:
            claims["frames" if source.is_video else "label", stem].append(source)
        if saves.crops:
            claims["crops", stem].append(source)
        if saves.predictions:
            claims["title", source.title].append(source)
    for (kind, name), claimants in claims.items():
        numbered = (
            NUMBERED.fullmatch(name) if kind == "label" else None
        )  # a_1.jpg has the label of a.mp4's first frame.
        if len(clash := claimants + (claims.get(("frames", numbered[1]), []) if numbered else [])) > 1:
            yield clash


def _shortened(stem: str, most_bytes: int) -> str:
    if len(encoded := os.fsencode(stem)) <= most_bytes:
        return stem
    return f"{encoded[: most_bytes - 9].decode(errors='ignore')}~{_digest(stem)}"


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
