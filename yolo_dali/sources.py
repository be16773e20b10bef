"""Paths, patterns, lists and bytes become ordered sources. Nothing is decoded here."""

from __future__ import annotations

import functools
import glob
import logging
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from yolo_dali.content import Kind, examine, kind_by_content
from yolo_dali.memory import Content, Source, is_content, snapshot

IMG_FORMATS = ("bmp", "dng", "jpeg", "jpg", "mpo", "png", "tif", "tiff", "webp", "pfm")
VID_FORMATS = ("asf", "avi", "gif", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ts", "wmv")
# YOLOv5 passes over these in a folder, and finding them there would renumber its files.
VID_FORMATS_WHEN_NAMED = (
    "264", "265", "3gp", "apng", "dav", "flv", "h264", "h265", "hevc", "m2ts", "mjpeg", "mjpg", "mts", "mxf", "ogv",
    "vob", "webm", "y4m",
)  # fmt: skip
MAX_NAMES_LOGGED = 3
MAX_PATH_CHARACTERS = 4096

PathLike = str | os.PathLike[str]
Inputs = PathLike | Content | Sequence[PathLike | Content]

log = logging.getLogger("yolo_dali")


def suffix_of(path: PathLike) -> str:
    return os.fspath(path).rpartition(".")[2].lower()


def kind_of(path: str) -> Kind | None:
    """What a file that is named outright is read as. The content decides where the suffix does not."""
    if suffix_of(path) in IMG_FORMATS:
        return "image"
    return "video" if suffix_of(path) in VID_FORMATS + VID_FORMATS_WHEN_NAMED else kind_by_content(path)


def read_list(path: PathLike) -> list[str]:
    """The lines of a list file, without blank ones, or surrounding spaces and quotes."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ValueError(f"{os.fspath(path)} is not UTF-8 text; save the list with the encoding UTF-8")
    # A name's bytes are UTF-8 on the disk too, whatever the locale says.
    lines = (os.fsdecode(line.strip().encode()) for line in text.split("\n"))
    return [line[1:-1] if len(line) > 2 and line[0] == line[-1] == '"' else line for line in lines if line]


def find_sources(inputs: Inputs) -> list[tuple[Source, Kind]]:
    """In YOLOv5's order, unless anything is in memory: that has no name to sort by, so the list's order holds."""
    items = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
    if not any(map(is_content, items)):
        return _with_kinds(*find_files(inputs))
    sources: list[tuple[Source, Kind]] = []
    for place, item in enumerate(items):
        if is_content(item):
            source = snapshot(f"memory-{place}", item)
            sources.append((source, examine(source)))
        else:
            sources += _with_kinds(*_files_of(_entries([item])))
    return sources


def find_files(source: Any) -> tuple[list[str], list[str]]:
    """Returns the images and the videos, as absolute paths in YOLOv5's order."""
    images, videos = _files_of(_entries(source))
    if not images and not videos:
        raise AssertionError(
            f"No images or videos found in {source}. Supported formats are:\n"
            f"images: {IMG_FORMATS}\nvideos: {VID_FORMATS}"
        )
    return images, videos


def _with_kinds(images: list[str], videos: list[str]) -> list[tuple[Source, Kind]]:
    return [*((path, "image") for path in images), *((path, "video") for path in videos)]


def _files_of(entries: Sequence[PathLike]) -> tuple[list[str], list[str]]:
    """Those that YOLOv5 does not read come last in their kind, since a video's place decides a stride's frames."""
    found: dict[Kind, list[str]] = {"image": [], "video": []}
    named, unnamed = [], []
    real_folder = functools.cache(os.path.realpath)  # Resolving each file from the root would slow a long list.
    for entry in entries:
        for path, is_named in _expand(entry, real_folder):
            suffix = suffix_of(path)
            if suffix in IMG_FORMATS or suffix in VID_FORMATS:
                found["image" if suffix in IMG_FORMATS else "video"].append(path)
            elif is_named:
                named.append(path)
            elif suffix in VID_FORMATS_WHEN_NAMED:
                unnamed.append(path)
    passed_over: dict[str, list[str]] = defaultdict(list)
    for path in named:
        try:
            kind = kind_of(path) if os.path.isfile(path) else None
            (found[kind] if kind else passed_over["neither an image nor a video"]).append(path)
        except OSError as error:
            passed_over[str(error.strerror).lower()].append(path)
    images, videos = found["image"], list[str]()
    for path in found["video"]:
        # FFmpeg would wait on a pipe for ever, and nothing could interrupt it.
        (passed_over["not a regular file"] if _is_pipe_or_device(path) else videos).append(path)
    for path in sorted(set(unnamed).difference(named)):
        passed_over["not one of YOLOv5's suffixes; name the file, or its suffix in a pattern"].append(path)
    for reason, paths in passed_over.items():
        more = f" and {len(paths) - MAX_NAMES_LOGGED} more" if len(paths) > MAX_NAMES_LOGGED else ""
        log.warning("Passing over %s%s: %s", ", ".join(paths[:MAX_NAMES_LOGGED]), more, reason)
    return images, videos


def _entries(source: Any) -> list[Any]:
    if isinstance(source, (str, os.PathLike)) and suffix_of(source) == "txt" and not os.path.isdir(source):
        source = read_list(source)
    entries = list(source) if isinstance(source, (list, tuple)) else [source]
    for entry in entries:
        if not isinstance(entry, (str, os.PathLike)):
            shown = entry if isinstance(entry, int | None) else type(entry).__name__  # It may hold a picture.
            raise TypeError(f"path must be a path, bytes, a binary file, an array, or a list of those; got {shown}")
        if len(os.fspath(entry)) > MAX_PATH_CHARACTERS:
            raise FileNotFoundError(f"a path has over {MAX_PATH_CHARACTERS} characters; give a file's content as bytes")
    return sorted(entries) if len(set(map(type, entries))) == 1 else sorted(entries, key=os.fspath)


def _expand(entry: PathLike, real_folder: Callable[[str], str]) -> Iterator[tuple[str, bool]]:
    """Yields each file, and whether the entry asked for its kind by name."""
    if _is_plain_file(entry):
        folder, name = os.path.split(entry)
        yield os.path.join(real_folder(folder), name), True
        return
    path = os.path.realpath(entry)
    if os.path.isfile(path):
        yield path, True
        return
    if os.path.isdir(path):
        for name in sorted(os.listdir(path)):
            if "." in name and name[0] != ".":
                yield os.path.join(path, name), False
    elif "*" in path:
        # As in YOLOv5, brackets are a character class; where that finds nothing, they are part of a name.
        for file in sorted(glob.glob(path, recursive=True) or glob.glob(path.replace("[", "[[]"), recursive=True)):
            yield file, suffix_of(file) == suffix_of(path)
    else:
        raise FileNotFoundError(f"{path} is not a regular file" if os.path.exists(path) else f"{path} does not exist")


def _is_pipe_or_device(path: str) -> bool:
    return not os.path.isfile(path) and not os.path.isdir(path) and os.path.exists(path)


def _is_plain_file(path: PathLike) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return False
