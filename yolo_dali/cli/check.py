"""`yolo-dali check`: compares a user's files with OpenCV, and reports the verdicts."""

import argparse
import json
import sys
from dataclasses import asdict, fields
from pathlib import Path

import cv2

from yolo_dali import __version__
from yolo_dali.cli import reports, samples
from yolo_dali.cli.comparison import LoaderSettings, Verdict, compare
from yolo_dali.cli.flags import NOT_PROVED
from yolo_dali.cli.reports import print_table
from yolo_dali.detect.terminal import progress_bar


def execute(options: argparse.Namespace) -> int:
    source, settings = _source_and_settings(options)
    verdicts: list[Verdict] = []
    if source is not None:
        device = _check(source, settings, options.out, verdicts)
    if options.generated:  # They get a pass of their own, so that the source's first video stays the first.
        folder = options.out / "generated"
        device = _check(samples.write_assortment(folder), settings, folder, verdicts)

    proved = sum(verdict.is_proved for verdict in verdicts)
    matches = all(verdict.matches for verdict in verdicts)
    unproved = sum(verdict.gpu_expected and not verdict.is_proved for verdict in verdicts)
    shortfall = ""
    if options.require_gpu and (unproved or not proved):
        shortfall = f"{unproved} of the files should have been" if proved else "no file was"
        shortfall = f"--require-gpu: {shortfall} proved on a GPU"
    if options.json:
        summary = {"device": device, "matches": matches, "files_proved_on_gpu": proved}
        print(json.dumps({**summary, "files": list(map(asdict, verdicts))}, indent=2))
    else:
        _print(verdicts, proved)
    if options.junit:
        cases = [_case(verdict, options.require_gpu) for verdict in verdicts]
        cases += [reports.Case("--require-gpu", "failure", shortfall)] if shortfall else []
        context = {**vars(settings), "device": device, "yolo_dali": __version__, "opencv": cv2.__version__}
        reports.write_junit(options.junit, "yolo-dali check", cases, context)
    if not any(verdict.frames or verdict.opencv_frames for verdict in verdicts):
        if verdicts and all(verdict.gpu_expected for verdict in verdicts):
            raise ValueError("none of the files can be read, so nothing was compared")
        raise ValueError("these settings leave no frame of the files, so nothing was compared")
    if shortfall:
        print(f"yolo-dali check: {shortfall}", file=sys.stderr)
    return 1 if not matches else NOT_PROVED if shortfall else 0


def _source_and_settings(options: argparse.Namespace) -> tuple[str | None, LoaderSettings]:
    source, sides = options.source, list(options.img_size)
    # argparse gives --img-size a SOURCE that follows it.
    if source is None and len(sides) > 1 and not (options.generated and len(sides) == 2 and sides[1].isdecimal()):
        source = sides.pop()
    if source is None and not options.generated:
        raise ValueError("give a SOURCE, or --generated, or both")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise ValueError(f"--img-size takes one whole number, or height and width, got {' '.join(sides)}")
    if options.batch is not None and options.batch < 1:
        raise ValueError(f"--batch must be at least 1, got {options.batch}")
    if options.batch is None and (options.dtype != "uint8" or not options.originals):
        raise ValueError("--dtype and --no-originals are for batches; add --batch N")
    given = {field.name: getattr(options, field.name) for field in fields(LoaderSettings)}
    given["img_size"] = list(map(int, sides)) if len(sides) == 2 else int(sides[0])
    return source, LoaderSettings(**given)


def _check(source: str | list[str], settings: LoaderSettings, pictures: Path, verdicts: list[Verdict]) -> str:
    """Adds the verdicts of one pass, and returns the device that it ran on."""
    with settings.loader(source) as listing:
        total, device = len(listing), str(listing.device)
    with progress_bar(total=total, unit="file", disable=None) as progress:

        def show(frames: int) -> None:
            progress.set_postfix_str(f"frame {frames}", refresh=frames % 30 == 0)

        for verdict in compare(source, settings, pictures, show):
            verdicts.append(verdict)
            progress.update()
    return device


def _frames(verdict: Verdict) -> str:
    ours, theirs = verdict.frames, verdict.opencv_frames
    return str(ours) if ours == theirs else f"{ours}, but OpenCV gives {theirs}"


def _note(verdict: Verdict) -> str:
    if verdict.picture:
        return f"{verdict.first_difference}; see {verdict.picture}"
    return verdict.first_difference or verdict.reason


def _case(verdict: Verdict, requires_gpu: bool) -> reports.Case:
    message = f"decoder: {verdict.decoder}; frames: {_frames(verdict)}; {_note(verdict)}".removesuffix("; ")
    case = reports.Case(verdict.file, "passed", message, verdict.seconds)
    if not verdict.matches or (requires_gpu and verdict.gpu_expected and not verdict.is_proved):
        return case._replace(outcome="failure")
    return case if verdict.frames else case._replace(outcome="skipped")


def _print(verdicts: list[Verdict], proved: int) -> None:
    rows = [(v.file, v.decoder, _frames(v), v.differing_bytes, _note(v)) for v in verdicts]
    print_table([("file", "decoder", "frames", "differing bytes", "note"), *rows])
    on_cpu = sum(verdict.decoder in ("ffmpeg", "opencv") for verdict in verdicts)
    print(f"\n{sum(not v.matches for v in verdicts)} of {len(verdicts)} files differ. {proved} match on the GPU.")
    if on_cpu:
        print(f"For {on_cpu} of them both sides decoded on the CPU, so nothing was proved about the GPU there.")
