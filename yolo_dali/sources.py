"""Paths, patterns and lists become an ordered list of files. Nothing is decoded here."""

from __future__ import annotations

import functools
import glob
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

IMG_FORMATS = ("bmp", "dng", "jpeg", "jpg", "mpo", "png", "tif", "tiff", "webp", "pfm")
VID_FORMATS = ("asf", "avi", "gif", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ts", "wmv")
# YOLOv5 passes over these in a folder, and finding them there would renumber its files.
VID_FORMATS_WHEN_NAMED = ("webm",)

PathLike = str | os.PathLike[str]


def suffix_of(path: PathLike) -> str:
    return os.fspath(path).rpartition(".")[2].lower()


def read_list(path: PathLike) -> list[str]:
    """The lines of a list file, without blank ones, or surrounding spaces and quotes."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ValueError(f"{os.fspath(path)} is not UTF-8 text; save the list with the encoding UTF-8")
    lines = (line.strip() for line in text.split("\n"))
    return [line[1:-1] if len(line) > 2 and line[0] == line[-1] == '"' else line for line in lines if line]


def find_files(source: PathLike | Sequence[PathLike]) -> tuple[list[str], list[str]]:
    """Returns the images and the videos, as absolute paths in YOLOv5's order."""
    if isinstance(source, (list, tuple)):
        entries = list(source)
    elif isinstance(source, (str, os.PathLike)):
        is_list = suffix_of(source) == "txt" and not os.path.isdir(source)
        entries = list(read_list(source)) if is_list else [source]
    else:
        raise TypeError(f"path must be a path or a list of paths, got {source!r}")
    images, videos = [], []
    real_folder = functools.cache(os.path.realpath)  # Resolving each file from the root would slow a long list.
    for entry in sorted(entries) if len(set(map(type, entries))) == 1 else sorted(entries, key=os.fspath):
        for path, is_named in _expand(entry, real_folder):
            if suffix_of(path) in IMG_FORMATS:
                images.append(path)
            elif suffix_of(path) in VID_FORMATS + VID_FORMATS_WHEN_NAMED * is_named:
                videos.append(path)
    if not images and not videos:
        raise AssertionError(
            f"No images or videos found in {source}. Supported formats are:\n"
            f"images: {IMG_FORMATS}\nvideos: {VID_FORMATS}"
        )
    return images, videos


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
        found = [os.path.join(path, name) for name in os.listdir(path) if "." in name and name[0] != "."]
    elif "*" in path:
        # As in YOLOv5, brackets are a character class; where that finds nothing, they are part of a name.
        found = glob.glob(path, recursive=True) or glob.glob(path.replace("[", "[[]"), recursive=True)
    else:
        raise FileNotFoundError(f"{path} does not exist")
    for file in sorted(found):
        yield file, suffix_of(file) == suffix_of(path)


def _is_plain_file(path: PathLike) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return False
