"""The detection jobs. Timed runs have the machine to themselves; all else is done beforehand, side by side."""

from __future__ import annotations

import contextlib
import functools
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.detection import loops, tracked_cameras
from benchmarks.detection.children import JobFailed, memory_held
from benchmarks.detection.compare import compare, frame_count, psnr
from benchmarks.detection.footage import Footage, Repeated
from benchmarks.detection.programs import FALLBACK_MARK, Finished, Programs
from benchmarks.measure import OURS, WHOLE_SECONDS, Result
from benchmarks.media import LOOP_FRAMES
from yolo_dali.runtime.limits import usable_cores

THEIRS, DETECT = "detect.py", f"{OURS} detect"
SAVED, LABELS, LARGE_LABELS = ("--save-txt",), ("--save-txt", "--nosave"), ("--save-txt", "--nosave", "--imgsz", "1280")
PART_FRAMES, MINUTE_FRAMES, SMALL_CARD_FRAMES, LONG_FRAMES = (count * LOOP_FRAMES for count in (3, 15, 20, 84))


@dataclass(frozen=True)
class Setup:
    programs: Programs
    footage: Footage
    repeats: int


def video(setup: Setup, workload: str) -> Iterator[Result]:
    minute, drawn_loop = setup.footage.video(MINUTE_FRAMES, MINUTE_FRAMES), _drawn_loop(setup)
    ours = setup.programs.detect(minute.whole, SAVED)  # First, so that its failure costs no wait for detect.py.
    runs = setup.programs.script(minute.whole, SAVED), ours
    rows = _their_row(workload, runs[0]), _our_row(workload, DETECT, ours, runs[0], minute)
    _note_whole_processes(rows, runs)
    videos = [run.folder / minute.whole.path.name for run in runs]
    if all(map(frame_count, videos)):
        _note_videos(rows, videos, drawn_loop)
    yield from rows


def clips(setup: Setup, workload: str) -> Iterator[Result]:
    return _race(setup, workload, setup.footage.clips, SAVED)


def labels(setup: Setup, workload: str) -> Iterator[Result]:
    return _race(setup, workload, setup.footage.video(PART_FRAMES, LONG_FRAMES), LABELS)


def photos(setup: Setup, workload: str) -> Iterator[Result]:
    return _race(setup, workload, setup.footage.photos, LABELS)


def photos_saved(setup: Setup, workload: str) -> Iterator[Result]:
    return _race(setup, workload, setup.footage.photos, SAVED)


def start(setup: Setup, workload: str) -> Iterator[Result]:
    """The rates are those of the whole process."""
    two, programs = setup.footage.two_photos, setup.programs
    turns = [(programs.script(two.whole, SAVED), programs.detect(two.whole, SAVED)) for _ in range(setup.repeats)]
    sides = list(zip(*turns, strict=True))
    theirs, ours = (_median_process(side, two.whole.frames) for side in sides)
    rows = _their_row(workload, theirs), _our_row(workload, DETECT, ours, theirs, two)
    for row, side in zip(rows, sides, strict=True):
        rates = [two.whole.frames / run.whole_seconds for run in side]
        row.slowest, row.fastest = min(rates), max(rates)
    _note_whole_processes(rows, (theirs, ours))
    yield from rows


def small_card(setup: Setup, workload: str) -> Iterator[Result]:
    sizes = {
        640: (setup.footage.video(PART_FRAMES, SMALL_CARD_FRAMES), LABELS),
        1280: (setup.footage.video(LOOP_FRAMES, SMALL_CARD_FRAMES), LARGE_LABELS),
    }
    on_free_card = {size: _their_part(setup, *job) for size, job in sizes.items()}
    with memory_held(setup.programs.device, loops.SMALL_CARD_BYTES, 3 * setup.programs.timeout) as free_bytes:
        for size, (footage, flags) in sizes.items():
            contender = f"{DETECT} --imgsz {size}"
            try:
                ours = setup.programs.detect(footage.whole, flags, marks_fallbacks=True)
            except JobFailed as error:
                yield _failed_row(workload, contender, error)
                continue
            fallbacks = [line[line.index(FALLBACK_MARK) :] for line in ours.lines if FALLBACK_MARK in line]
            print(*dict.fromkeys(fallbacks), sep="", end="")
            row = _our_row(workload, contender, ours, on_free_card[size], footage)
            row.times_yolov5 = None  # detect.py had the whole card, and may have run beside other work.
            row.notes |= {"free GiB": free_bytes / 2**30, "fallbacks": len(fallbacks)}
            yield row


def _loop(name: str, setup: Setup, workload: str) -> Iterator[Result]:
    return loops.race(setup.programs, setup.footage, loops.LOOPS[name])


def _loops_on_a_small_card(setup: Setup, workload: str) -> Iterator[Result]:
    return loops.on_a_small_card(setup.programs, setup.footage)


def _cameras(setup: Setup, workload: str) -> Iterator[Result]:
    return tracked_cameras.results(setup.programs, setup.footage, workload)


def _race(setup: Setup, workload: str, footage: Repeated, flags: tuple[str, ...]) -> Iterator[Result]:
    yield _their_row(workload, theirs := _their_part(setup, footage, flags))
    ours = setup.programs.detect(footage.whole, flags)
    yield _our_row(workload, DETECT, ours, theirs, footage)
    shutil.rmtree(ours.folder)  # The saved photos take gigabytes.


def _their_part(setup: Setup, footage: Repeated, flags: tuple[str, ...]) -> Finished:
    return _shared_script(setup.programs, footage.part, flags, footage.untimed_frames)


_shared_script = functools.cache(Programs.script)


@functools.cache
def _drawn_loop(setup: Setup) -> list[Path]:
    """What detect.py hands its encoder: it draws the same on a frame that comes as a picture."""
    stills = setup.footage.stills()
    drawn = setup.programs.script(stills, ()).folder.glob("*.bmp")
    shutil.rmtree(stills.path)
    return sorted(drawn, key=lambda path: int(path.stem.rpartition("_")[2]))


def _median_process(runs: Sequence[Finished], frames: int) -> Finished:
    seconds = statistics.median(run.whole_seconds for run in runs)
    start_up = statistics.median(run.start_up_seconds for run in runs)
    return replace(runs[-1], whole_seconds=seconds, start_up_seconds=start_up, frames_per_second=frames / seconds)


def _their_row(workload: str, run: Finished) -> Result:
    rate, notes = run.frames_per_second, {"boxes a frame": run.boxes_per_frame, "start-up s": run.start_up_seconds}
    return Result(workload, THEIRS, rate, rate, rate, times_yolov5=1, notes=notes)


def _our_row(workload: str, contender: str, ours: Finished, theirs: Finished, footage: Repeated) -> Result:
    row = replace(_their_row(workload, ours), contender=contender)
    row.times_yolov5 = ours.frames_per_second / theirs.frames_per_second
    files, row.compared_bytes, row.differing_bytes, row.failure = compare(ours.folder, theirs.folder, footage.twins)
    row.notes["files"] = files
    return row


def _failed_row(workload: str, contender: str, error: JobFailed) -> Result:
    print(f"{workload}: {error}", file=sys.stderr, flush=True)
    return Result(workload, contender, 0, 0, 0, failure=str(error).partition("\n")[0])


def _note_whole_processes(rows: Sequence[Result], runs: Sequence[Finished]) -> None:
    for row, run in zip(rows, runs, strict=True):
        row.notes[WHOLE_SECONDS] = run.whole_seconds
    rows[1].notes["x whole process"] = runs[0].whole_seconds / runs[1].whole_seconds


def _note_videos(rows: Sequence[Result], videos: Sequence[Path], drawn_loop: Sequence[Path]) -> None:
    with ThreadPoolExecutor() as pool:
        qualities = pool.map(functools.partial(psnr, drawn_loop=drawn_loop), videos)
    for row, path, (colour, luma) in zip(rows, videos, qualities, strict=True):
        row.notes |= {"video MiB": path.stat().st_size / 2**20, "PSNR dB": colour, "luma PSNR dB": luma}


class Job(NamedTuple):
    workload: str
    measure: Callable[[Setup, str], Iterator[Result]]
    footage: str  # The attribute of `Footage` that it reads.
    untimed_run: Callable[[Setup], object] | None = None


def _large_labels(setup: Setup) -> Finished:
    return _their_part(setup, setup.footage.video(LOOP_FRAMES, SMALL_CARD_FRAMES), LARGE_LABELS)


JOBS = {
    "detect-video": Job("detect: a minute of 1080p, saved", video, "loop", _drawn_loop),
    "detect-clips": Job("detect: 720p clips, saved", clips, "clips"),
    "detect-labels": Job("detect: 1080p, labels", labels, "loop"),
    "detect-photos": Job("detect: photos, labels", photos, "photos"),
    "detect-photos-saved": Job("detect: photos, saved", photos_saved, "photos"),
    "detect-start": Job("detect: two photos, whole process", start, "two_photos"),
    "detect-small-card": Job("detect: 1080p on a small card", small_card, "loop", _large_labels),
    **{name: Job(loop.title, functools.partial(_loop, name), "loop") for name, loop in loops.LOOPS.items()},
    **{name: Job(name, _cameras, "loop") for name in tracked_cameras.JOBS},
    "loops-small-card": Job("loops on a small card", _loops_on_a_small_card, "loop"),
}


def results(setup: Setup, names: Sequence[str]) -> Iterator[Result]:
    """A job that fails gives a row that says so, and the others go on."""
    jobs = [JOBS[name] for name in names]
    _prepare(setup, jobs)
    for job in jobs:
        try:
            yield from job.measure(setup, job.workload)
        except JobFailed as error:
            yield _failed_row(job.workload, OURS, error)


def _prepare(setup: Setup, jobs: Sequence[Job]) -> None:
    """Each program also runs once on two photos, so that no timed run pays for cold caches."""
    two, programs = setup.footage.two_photos.whole, setup.programs
    with ThreadPoolExecutor(usable_cores()) as pool:
        runs: list[Future[Any]] = [pool.submit(run, two, SAVED) for run in (programs.script, programs.detect)]
        list(pool.map(functools.partial(getattr, setup.footage), {job.footage for job in jobs}))
        if programs.ultralytics_weights:
            runs.append(pool.submit(programs.ultralytics, setup.footage.looped(LOOP_FRAMES), "track", {}, {}))
        runs += [pool.submit(job.untimed_run, setup) for job in jobs if job.untimed_run]
        for run in runs:
            with contextlib.suppress(JobFailed):  # The job meets the failure again, and reports it.
                run.result()
