"""Readies the output folder for a run, fresh or resumed, before its first frame."""

from __future__ import annotations

import contextlib
import os
import zlib
from argparse import Namespace
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from yolo_dali.detect.results import clearing, names
from yolo_dali.detect.results.names import Saves, Source
from yolo_dali.detect.results.record import NAME, Record
from yolo_dali.detect.results.tables import DETECTIONS, tables_of
from yolo_dali.sources.redaction import without_secrets

SETTINGS = """imgsz conf_thres iou_thres max_det classes agnostic_nms augment half dnn vid_stride interval start end
    nosave save_txt save_conf save_format save_csv save_table save_crop line_thickness hide_labels hide_conf
    video_codec"""


def settings_of(options: Namespace, device_type: str) -> dict[str, Any]:
    """All that decides the results."""
    source = str(options.source)
    return {
        "source": without_secrets(source) if "://" in source else os.path.abspath(source),
        "weights": list(map(_fingerprint, options.weights or [])),
        "data": options.data and _fingerprint(options.data),
        "device": device_type,
        **{name: getattr(options, name) for name in SETTINGS.split()},
    }


def stamp_of(file: str) -> list[int]:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return [status.st_size, status.st_mtime_ns]
    return []


def unfinished(sources: Mapping[Source, str], record: Record) -> list[Source]:
    """Of sources with their files. One that was skipped, or has changed since, is done again."""
    return [
        source
        for source, file in sources.items()
        if not (entry := record.finished.get(source.path)) or entry.status == "skipped" or entry.stamp != stamp_of(file)
    ]


def prepare(
    folder: Path, sources: Mapping[Source, str], saves: Saves, settings: dict[str, Any], resumes: bool,
    classes: Collection[str],
) -> None:  # fmt: skip
    """Changes nothing if it refuses. Otherwise, a kill at any point leaves a folder that can be resumed."""
    record = Record(folder)
    goes_on = resumes and record.settings is not None
    if goes_on:
        record.require(settings)
    elif resumes and folder.is_dir() and set(os.listdir(folder)) - {NAME}:
        raise ValueError(f"{folder} has no {NAME}, so there is no run to resume in it; --exist-ok writes into it")
    names.plan(list(sources), saves, record.entries)
    pending = unfinished(sources, record) if goes_on else list(sources)
    doomed = [folder / name for name in clearing.earlier_results(folder, pending, saves, record, classes)]
    ours = set(doomed) if goes_on else {folder / clearing.source_of(entry).picture for entry in record.entries.values()}
    clearing.refuse_sources(doomed, sources.values(), ours)

    folder.mkdir(parents=True, exist_ok=True)
    if not goes_on:
        record.begin(settings)
    for path in doomed:
        path.unlink()
    for table in tables_of(saves):
        table.tidy(folder, list(sources), dropped=pending)
    if saves.detections:
        DETECTIONS.append(folder, b"")
    if saves.labels:
        (folder / "labels").mkdir(exist_ok=True)


def _fingerprint(name: str | os.PathLike[str]) -> str:
    if not os.path.isfile(name):
        return without_secrets(os.fspath(name))
    return f"{os.path.basename(name)} {zlib.crc32(Path(name).read_bytes()):08x}"
