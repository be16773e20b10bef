"""Paths, patterns, lists and bytes become ordered sources. Nothing is decoded here."""

import functools
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from yolo_dali.runtime.errors import Unreadable
from yolo_dali.runtime.logs import log
from yolo_dali.sources.content import CONVERT, MediaKind, examine, kind_by_content, why_photo_is_unreadable
from yolo_dali.sources.memory import Content, InMemory, Source, is_content, snapshot
from yolo_dali.sources.redaction import without_secrets

IMG_FORMATS = ("bmp", "dng", "jpeg", "jpg", "mpo", "png", "tif", "tiff", "webp", "pfm")
VID_FORMATS = ("asf", "avi", "gif", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ts", "wmv")
# YOLOv5 passes over these in a folder, and finding them there would renumber its files.
VID_FORMATS_WHEN_NAMED = (
    "264", "265", "3gp", "apng", "dav", "flv", "h264", "h265", "hevc", "m2ts", "mjpeg", "mjpg", "mts", "mxf", "ogv",
    "vob", "webm", "y4m",
)  # fmt: skip
VIDEO_SUFFIXES = VID_FORMATS + VID_FORMATS_WHEN_NAMED
IMG_FORMATS_WHEN_NAMED = ("avif", "hdr", "j2k", "jfif", "jp2", "jpe", "pam", "pbm", "pgm", "pnm", "ppm")
IMG_FORMATS_TO_CONVERT = (
    "arw", "cr2", "cr3", "exr", "heic", "heif", "hif", "jxl", "nef", "orf", "psd", "qoi", "raf", "rw2", "tga",
)  # fmt: skip
WHY_UNNAMED_ARE_PASSED_OVER = {
    **dict.fromkeys(
        VID_FORMATS_WHEN_NAMED + IMG_FORMATS_WHEN_NAMED,
        "not one of YOLOv5's suffixes; to read such files, name them or give a pattern with their suffix",
    ),
    **dict.fromkeys(IMG_FORMATS_TO_CONVERT, f"a kind of photo that YOLOv5 does not read; {CONVERT}"),
}
# `Path` leaves one slash of a URL's two, and people leave out the scheme before a login.
ADDRESS = re.compile(r"\w\w:/|^[^/]*:.*@")
MAX_NAMES_LOGGED = 3
MAX_PATH_CHARACTERS = 4096
MAX_LINE_CHARACTERS = 2**16  # A signed URL may be longer than any path.

PathLike = str | os.PathLike[str]
Inputs = PathLike | Content | Iterable[PathLike | Content]


def suffix_of(path: PathLike) -> str:
    return os.fspath(path).rpartition(".")[2].lower()


def kind_of(path: str) -> MediaKind | None:
    """Returns what a file that is named outright is read as. The content decides where the suffix does not."""
    if suffix_of(path) in IMG_FORMATS:
        return "image"
    return "video" if suffix_of(path) in VIDEO_SUFFIXES else kind_by_content(path)


def read_list(path: PathLike) -> Iterator[str]:
    """Yields the lines of a list file, without blank ones, or surrounding spaces and quotes.

    They are read one by one, so that a huge file of another kind is refused at its start.
    """
    not_text = f"{os.fspath(path)} is not UTF-8 text; save the list with the encoding UTF-8"
    with open(path, encoding="utf-8-sig") as file:
        try:
            while line := file.readline(MAX_LINE_CHARACTERS):
                if "\0" in line:
                    raise ValueError(not_text)
                if len(line) == MAX_LINE_CHARACTERS:
                    raise ValueError(f"{os.fspath(path)} has a line too long for a list; put one source on each line")
                # A name's bytes are UTF-8 on the disk too, whatever the locale says.
                if entry := os.fsdecode(line.strip().encode()):
                    yield entry[1:-1] if len(entry) > 2 and entry[0] == entry[-1] == '"' else entry
        except UnicodeDecodeError:
            raise ValueError(not_text) from None


def is_collection(value: object) -> TypeGuard[Iterable[Any]]:
    """Tells a collection of sources from one source. A text, a file object and an array can be iterated too."""
    return isinstance(value, Iterable) and not isinstance(value, (str, os.PathLike, Mapping)) and not is_content(value)


def find_sources(inputs: Inputs, keeps_order: bool = False) -> list[tuple[Source, MediaKind]]:
    """Returns the sources in YOLOv5's order, or in the caller's with `keeps_order` or if any is held in memory."""
    # Content is copied at once, since a generator may reuse its array or close its file.
    items = [
        item if isinstance(item, str) or not is_content(item) else snapshot(f"memory-{place}", item)
        for place, item in enumerate(inputs if is_collection(inputs) else [inputs])
    ]
    given = items if is_collection(inputs) else inputs
    sources: list[tuple[Source, MediaKind]] = []
    if keeps_order or any(isinstance(item, InMemory) for item in items):
        for item in items:
            sources += [(item, examine(item))] if isinstance(item, InMemory) else _files_of(_entries([item]))
    else:
        # A walk names folders and also their files. A list keeps such repeats, as in YOLOv5.
        may_be_walk = is_collection(inputs) and not isinstance(inputs, (list, tuple))
        sources = _files_of(_entries(given), may_be_walk)
    if not sources:
        raise _nothing_found(given)
    return sources


def _nothing_found(source: Any) -> Unreadable:
    entries = _entries(source)
    shown = f"[{_some_of(list(map(os.fspath, entries)))}]" if isinstance(source, (list, tuple)) else source
    parent = next((os.fspath(entry) for entry in entries if _holds_folders(entry)), None)
    hint = f" To search the folders within, give {os.path.join(parent, '**')!r}." if parent else ""
    return Unreadable(
        f"No images or videos found in {shown}.{hint} Supported formats are:\n"
        f"images: {IMG_FORMATS}\nvideos: {VID_FORMATS}"
    )


def image_source(path: str) -> Source:
    """Returns the path, or for a format that OpenCV lacks, a stand-in that is refused at its place with the cause."""
    problem = suffix_of(path) not in IMG_FORMATS and why_photo_is_unreadable(path)
    return InMemory(path, b"", problem) if problem else path


def folder_resolver() -> Callable[[PathLike], str]:
    """Returns a function that resolves the links in a file's folder, once for each folder, as lists can be long."""
    real_folder = functools.cache(lambda folder: os.path.join(os.path.realpath(folder), ""))

    def in_real_folder(file: PathLike) -> str:
        folder, slash, name = os.fspath(file).rpartition("/")
        return real_folder(folder + slash) + name

    return in_real_folder


def _files_of(entries: Sequence[PathLike], may_be_walk: bool = False) -> list[tuple[Source, MediaKind]]:
    """Lists images, then videos. Files that YOLOv5 skips come last, as a video's place decides a stride's frames."""
    found: dict[MediaKind, list[str]] = {"image": [], "video": []}
    named, unnamed = [], []
    in_real_folder = folder_resolver()
    walked = set(map(in_real_folder, entries)) if may_be_walk else set()
    for entry in entries:
        for path, is_named in _expand(entry, in_real_folder):
            if not is_named and path in walked:
                continue
            suffix = suffix_of(path)
            if suffix in IMG_FORMATS or suffix in VID_FORMATS:
                found["image" if suffix in IMG_FORMATS else "video"].append(path)
            elif is_named:
                named.append(path)
            elif suffix in WHY_UNNAMED_ARE_PASSED_OVER:
                unnamed.append(path)
    passed_over: dict[str, list[str]] = defaultdict(list)
    for path in named:
        try:
            kind = kind_of(path) if os.path.isfile(path) else None
            (found[kind] if kind else passed_over["neither an image nor a video"]).append(path)
        except OSError as error:
            passed_over[str(error.strerror).lower()].append(path)
    sources: list[tuple[Source, MediaKind]] = [(image_source(path), "image") for path in found["image"]]
    for path in found["video"]:
        if _is_pipe_or_device(path):  # FFmpeg would wait on a pipe for ever, and nothing could interrupt it.
            passed_over["not a regular file"].append(path)
        else:
            sources.append((path, "video"))
    for path in sorted(set(unnamed).difference(named)):
        passed_over[WHY_UNNAMED_ARE_PASSED_OVER[suffix_of(path)]].append(path)
    for reason, paths in passed_over.items():
        log.warning("Passing over %s: %s", _some_of(paths), reason)
    return sources


def _some_of(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - MAX_NAMES_LOGGED} more" if len(paths) > MAX_NAMES_LOGGED else ""
    return ", ".join(paths[:MAX_NAMES_LOGGED]) + more


def _entries(source: Any) -> list[Any]:
    given: Iterable[Any] = source if isinstance(source, (list, tuple)) else [source]
    entries = []
    if isinstance(source, (str, os.PathLike)) and suffix_of(source) == "txt" and not os.path.isdir(source):
        _refuse_address(os.fspath(source))
        given = map(_present, read_list(source))
    for entry in given:
        if not isinstance(entry, (str, os.PathLike)):
            shown = entry if isinstance(entry, int | None) else type(entry).__name__  # It may hold a picture.
            hint = ", and a camera's number goes to LoadStreams" * isinstance(entry, int)
            raise TypeError(f"path must be a path, bytes, a binary file, an array or a list; got {shown}{hint}")
        if len(text := os.fspath(entry)) > MAX_PATH_CHARACTERS:
            raise FileNotFoundError(f"a path has over {MAX_PATH_CHARACTERS} characters; give a file's content as bytes")
        _refuse_address(text)
        entries.append(entry)
    return sorted(entries) if len(set(map(type, entries))) == 1 else sorted(entries, key=os.fspath)


def _present(line: str) -> str:
    """Stops at the first line that names nothing, so that a huge text of another kind is not read to its end."""
    if "*" not in line and not os.path.lexists(line) and not os.path.exists(path := os.path.realpath(line)):
        _refuse_address(line)
        raise FileNotFoundError(f"{path[:MAX_PATH_CHARACTERS]} does not exist")
    return line


def _refuse_address(entry: str) -> None:
    if ":" in entry and ADDRESS.search(entry) and not os.path.exists(entry) and not glob.glob(entry, recursive=True):
        raise FileNotFoundError(
            f"{without_secrets(entry)} does not exist as a file, and LoadImages opens no URL; "
            "cameras go in a .streams list, or to LoadStreams"
        )


def _expand(entry: PathLike, in_real_folder: Callable[[PathLike], str]) -> list[tuple[str, bool]]:
    """Returns each file, and whether the entry asked for its kind by name."""
    try:
        if stat.S_ISREG(os.lstat(entry).st_mode):  # One call tells that it is a file and no link.
            return [(in_real_folder(entry), True)]
    except OSError:
        pass  # It may be a pattern.
    path = os.path.realpath(entry)
    if os.path.isfile(path):
        return [(path, True)]
    if os.path.isdir(path):
        names = (name for name in sorted(os.listdir(path)) if "." in name and name[0] != ".")
        return [(os.path.join(path, name), False) for name in names]
    if "*" not in path:
        raise FileNotFoundError(f"{path} is not a regular file" if os.path.exists(path) else f"{path} does not exist")
    # As in YOLOv5, brackets are a character class; where that finds nothing, they are part of a name.
    files = glob.glob(path, recursive=True) or glob.glob(path.replace("[", "[[]"), recursive=True)
    return [(file, suffix_of(file) == suffix_of(path)) for file in sorted(files)]


def _holds_folders(path: PathLike) -> bool:
    return any(name[0] != "." for name in next(os.walk(path), ("", [], []))[1])


def _is_pipe_or_device(path: str) -> bool:
    return not os.path.isfile(path) and not os.path.isdir(path) and os.path.exists(path)
