"""Where each source's results go. They have detect.py's names, unless two sources would share one."""

import functools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

MAX_NAME_BYTES = 255
# A stem has to leave room for ".txt", for "_1234567.txt", and for the time of a camera's video.
PLAIN_BYTES, NUMBER_BYTES, TIME_BYTES = 4, 12, 21
NUMBERED = re.compile(r"(.*)_(0|[1-9]\d*)", re.DOTALL)


class Saves(NamedTuple):
    pictures: bool
    labels: bool
    crops: bool
    predictions: bool
    detections: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        switches = (bool(settings.get(name)) for name in ("save_txt", "save_crop", "save_csv", "save_table"))
        return cls(not settings.get("nosave"), *switches)


@dataclass(eq=False, slots=True)
class NamedSource:
    """`path` is the source as it is shown. `folder` is empty or ends with a slash, and recurs in labels/ and crops/."""

    path: str
    is_video: bool
    folder: str = ""
    stem: str = ""
    is_camera: bool = False

    def __post_init__(self) -> None:
        self.stem = self.stem or self.own_stem

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def own_stem(self) -> str:
        stem, _, suffix = (name := self.name).rpartition(".")
        return stem if stem and suffix else name

    @property
    def parent(self) -> str:
        """This is the folder that the source lies in, spelt as `folder` is."""
        return plain_folder(self.path.rstrip("/").rpartition("/")[0])

    @property
    def title(self) -> str:
        """This is the source's name in predictions.csv."""
        return self.folder + self.name

    @property
    def picture(self) -> str:
        return f"{self.folder}{self.stem}.mp4" if self.is_video else self.title

    def label(self, number: int | None) -> str:
        return f"labels/{self.folder}{self.stem}{'' if number is None else f'_{number}'}.txt"

    def crop(self, kind: str, number: int) -> str:
        return f"crops/{plain_folder(kind)}{self.folder}{self.stem}{number if number > 1 else ''}.jpg"


@functools.lru_cache(maxsize=1024)
def plain_folder(path: str) -> str:
    """Makes the path relative, with a slash after each part, and with no part that leads upwards."""
    return "".join("__/" if part == ".." else f"{part}/" for part in path.split("/") if part not in ("", "."))


def give_names(
    sources: Sequence[NamedSource], earlier: Mapping[str, NamedSource], saves: Saves, mirrors: bool, root: str | None
) -> str | None:
    """Names the sources that are about to be done. `earlier` has those with results in the folder, by path.

    An earlier name is kept unless this run's kinds of result would make it clash. The others are those that one run on
    all the sources would give. `root` is the folder whose tree is mirrored, or None while none is; it is returned.
    """
    paths = {source.path for source in sources}
    settled = [source for path, source in earlier.items() if path not in paths]
    everyone = [*sources, *(NamedSource(each.path, each.is_video) for each in settled)]
    for source in everyone:
        source.folder, source.stem = "", _shortened(source.own_stem, _room_for(source, saves))
    if root is None and (mirrors or any(len({s.parent for s in clash}) > 1 for clash in _clashes(everyone, saves))):
        root = _common_folder({source.parent for source in everyone})
    for source in everyone if root is not None else ():
        source.folder = _mirrored(source.parent, root or "")

    # Within one folder, crops are numbered on, and only the suffix tells the sources apart.
    saves = saves._replace(crops=False)
    for source in _in_clashes(everyone, saves):
        source.stem = _shortened(source.name, _room_for(source, saves._replace(crops=True)))
    for source in sources:
        if known := earlier.get(source.path):
            source.folder, source.stem = known.folder, known.stem
    everyone[len(sources) :] = settled
    for may_have_results in (False, True):
        for source in _in_clashes(everyone, saves):
            if source.path in paths and (may_have_results or source.path not in earlier):
                source.folder += f"{_digest(source.path)}/"
        if paths.isdisjoint(earlier):
            break
    return root


def ranks_of(sources: Sequence[NamedSource], count: int, saves: Saves) -> list[int]:
    """Gives each source a rank. The crops of a.jpg and a2.jpg can have the same names, so one rank gets both."""
    if count == 1 or not saves.crops:
        return [index % count for index in range(len(sources))]
    families: dict[str, int] = {}
    stems = [source.folder + source.stem for source in sources]
    known = set(stems)
    roots = (next(filter(known.__contains__, without_digits(stem))) for stem in stems)
    return [families.setdefault(root, len(families)) % count for root in roots]


def without_digits(stem: str) -> Iterator[str]:
    """Yields the stems whose crops can have this name, the shortest first."""
    return (stem[:end] for end in range(len(stem.rstrip("0123456789")), len(stem) + 1))


def _common_folder(folders: Iterable[str]) -> str:
    shared = os.path.commonprefix(list(folders))  # noqa: RUF071  It is cut back to a whole part.
    return shared[: shared.rfind("/") + 1]


@functools.lru_cache(maxsize=1024)
def _mirrored(parent: str, root: str) -> str:
    """Returns the folder's path below the root, or else below the folder that the two have in common."""
    return parent[len(_common_folder([parent, root])) :]


def _in_clashes(sources: Sequence[NamedSource], saves: Saves) -> set[NamedSource]:
    return {source for clash in _clashes(sources, saves) for source in clash}


def _clashes(sources: Sequence[NamedSource], saves: Saves) -> Iterator[tuple[NamedSource, NamedSource]]:
    """Yields pairs of sources that would write to one name. Each source that clashes is in some pair."""
    if saves.pictures:
        yield from _claims(sources, (source.picture for source in sources), {})
    if saves.predictions:
        yield from _claims(sources, (source.title for source in sources), {})
    if saves.crops:
        yield from _claims(sources, (source.folder + source.stem for source in sources), {})
    if saves.labels:
        stills, videos = ([source for source in sources if source.is_video == kind] for kind in (False, True))
        yield from _claims(stills, (source.folder + source.stem for source in stills), {})
        by_stem: dict[str, NamedSource] = {}
        yield from _claims(videos, (source.folder + source.stem for source in videos), by_stem)
        for still in stills if videos else ():  # a_1.jpg has the label of a.mp4's first frame.
            if (numbered := NUMBERED.fullmatch(still.folder + still.stem)) and (video := by_stem.get(numbered[1])):
                yield video, still


def _claims(
    sources: Sequence[NamedSource], names: Iterable[str], owners: dict[str, NamedSource]
) -> Iterator[tuple[NamedSource, NamedSource]]:
    for source, name in zip(sources, names, strict=True):
        if (owner := owners.setdefault(name, source)) is not source:
            yield owner, source


def _room_for(source: NamedSource, saves: Saves) -> int:
    if source.is_camera:
        return MAX_NAME_BYTES - TIME_BYTES
    if saves.crops or (source.is_video and saves.labels):
        return MAX_NAME_BYTES - NUMBER_BYTES
    return MAX_NAME_BYTES - PLAIN_BYTES


def _shortened(stem: str, most_bytes: int) -> str:
    if 4 * len(stem) <= most_bytes or len(encoded := os.fsencode(stem)) <= most_bytes:
        return stem
    return f"{encoded[: most_bytes - 9].decode(errors='ignore')}~{_digest(stem)}"


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
