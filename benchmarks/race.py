"""One set of files, read by us and by each peer that can."""

from __future__ import annotations

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from benchmarks import contenders, peers, verify
from benchmarks.measure import OURS, YOLOV5, Bench, Contender, Result
from benchmarks.media import Footage
from yolo_dali.cli.comparison import differing_bytes
from yolo_dali.decoders.nvdec import video_limits
from yolo_dali.device.card import Card, card_of
from yolo_dali.sources.finding import kind_of

BATCHES, TUPLES = f"{OURS} batches(32)", f"{OURS} NumPy tuples"
POOL, STOCK_DALI, TORCHCODEC = "OpenCV on a thread pool", "stock DALI", "torchcodec on threads"
RIVALS = ("ceiling", TORCHCODEC, STOCK_DALI, POOL)
BRIEF_RUN_SECONDS, BRIEF_CHECK_SECONDS = 2.0, 4.0
FIRST_PASS = """
import sys, time
start = time.perf_counter()
import yolo_dali
imported = time.perf_counter()
loader = yolo_dali.LoadImages(sys.stdin.read().split(chr(0)), device=sys.argv[1])
frames = sum(map(len, loader.batches(32)))
print(imported - start, time.perf_counter() - imported, frames)
"""


def first_pass(files: Sequence[str], device: torch.device) -> dict[str, float]:
    """In a new process, with the start of CUDA, the kernels, the probes and the decoders."""
    command = [sys.executable, "-c", FIRST_PASS, str(device)]
    output = subprocess.run(command, input="\0".join(files), capture_output=True, text=True, check=True).stdout
    import_seconds, seconds, frames = map(float, output.split())
    return {"import s": import_seconds, "first pass s": seconds, "first pass frames/s": frames / seconds}


@dataclass
class Race:
    bench: Bench
    workload: str
    footage: Footage
    rates: dict[str, float] = field(default_factory=dict)

    def against_peers(self, decoder_name: str) -> Iterator[Result]:
        yield from self._peers(decoder_name)
        yield self.our_batches(BATCHES)

    def briefly(self, in_order: bool = True) -> Iterator[Result]:
        """One sample of a peer or two, then ours. The limits keep it brief even if a slow decoder gets the files."""
        (files, made_of, _), bench = self.footage, self.bench
        once = replace(self, bench=replace(bench, repeats=1))  # It shares our rates.
        yield once.measure(YOLOV5, partial(contenders.yolov5_loop, files), sampled=True)
        if bench.on_gpu and kind_of(files[0]) == "image":
            yield from once._stock_dali(files, auto=False)  # It needs one shape for all.
        limited = replace(self, bench=replace(bench, limit_seconds=BRIEF_RUN_SECONDS))
        result = limited._timed_batches(BATCHES if in_order else f"{BATCHES} in_order=False", in_order=in_order)
        counts = verify.on_device(files, made_of, bench.device, BRIEF_CHECK_SECONDS, in_order)
        result.differing_bytes, result.compared_bytes = counts
        yield result

    def as_fits_the_device(self, decoder_name: str) -> Iterator[Result]:
        """Without a GPU each pass takes seconds, so only the batches are timed."""
        return self.everyone(decoder_name) if self.bench.on_gpu else self.against_peers(decoder_name)

    def everyone(self, decoder_name: str) -> Iterator[Result]:
        """Also our first pass, and our tuples."""
        files, device = self.footage.files, self.bench.device
        yield from self._peers(decoder_name)
        batches = self.our_batches(BATCHES)
        batches.notes |= first_pass(files, device)
        yield batches
        tuples = self.measure(TUPLES, partial(contenders.our_tuples, files, device))
        tuples.differing_bytes, tuples.compared_bytes = verify.in_tuples(files, device, self.footage.expected())
        yield tuples

    def our_batches(self, name: str, **settings: Any) -> Result:
        files, device = self.footage.files, self.bench.device
        settings |= {"auto": self.footage.auto}
        result = self._timed_batches(name, **settings)
        counts = verify.in_batches(files, device, self.footage.expected(), **settings)
        result.differing_bytes, result.compared_bytes = counts
        return result

    def ceiling(self, video: str, card: Card) -> Result:
        return self.measure("ceiling", partial(contenders.nvdec_ceiling, video, card), sampled=True)

    def measure(self, name: str, run: Contender, sampled: bool = False) -> Result:
        result = self.bench.measure(self.workload, name, run, sampled)
        rate = self.rates[name] = result.frames_per_second
        result.times_yolov5 = rate / self.rates.get(YOLOV5, rate)
        if result.is_ours:
            result.notes = {f"x {peer}": rate / self.rates[peer] for peer in RIVALS if peer in self.rates}
        return result

    def _timed_batches(self, name: str, **settings: Any) -> Result:
        decoders: set[str] = set()
        run = partial(contenders.our_batches, self.footage.files, self.bench.device, decoders=decoders, **settings)
        result = self.measure(name, run)
        result.decoder = " and ".join(sorted(decoders))
        return result

    def _peers(self, decoder_name: str) -> Iterator[Result]:
        """`decoder_name` is the one that a GPU gives these files."""
        (files, _, auto), on_gpu = self.footage, self.bench.on_gpu
        yield self.measure(YOLOV5, partial(contenders.yolov5_loop, files, auto), sampled=on_gpu)
        # At a pace like ours the pool is timed as we are, unless each of its threads would read everything.
        sampled = (on_gpu and decoder_name != "opencv") or len(files) < contenders.pool_threads(files)
        yield self.measure(POOL, partial(contenders.opencv_pool, files, auto), sampled)
        if decoder_name == "nvdec":
            yield from self._video_peers([file for file in files if kind_of(file) == "video"])
        elif decoder_name == "nvjpeg" and on_gpu:
            yield from self._stock_dali([file for file in files if kind_of(file) == "image"], auto)

    def _stock_dali(self, images: Sequence[str], auto: bool) -> Iterator[Result]:
        batches = partial(peers.stock_dali, images, self.bench.device, auto)
        timed = partial(self.measure, STOCK_DALI, partial(peers.counted, batches), sampled=True)
        return _if_it_runs(STOCK_DALI, batches, timed, verify.read_expected(images, auto))

    def _video_peers(self, videos: Sequence[str]) -> Iterator[Result]:
        device = self.bench.device
        if not (card := card_of(device)):
            return
        yield self.ceiling(videos[0], card)
        run = partial(peers.torchcodec_on_threads, videos, device, video_limits(card, "h264").decoders)
        batches, timed = partial(peers.torchcodec, videos, device), partial(self.measure, TORCHCODEC, run)
        yield from _if_it_runs(TORCHCODEC, batches, timed, verify.read_expected(videos, self.footage.auto))


def _if_it_runs(
    name: str, batches: Callable[[], peers.Batches], timed: Callable[[], Result], frames: Iterator[verify.Expected]
) -> Iterator[Result]:
    """A GPU peer's result, with its first few images compared."""
    if (first := peers.first_batch(name, batches)) is None:
        return
    result, expected = timed(), [frame[0] for frame in itertools.islice(frames, 8)]
    result.differing_bytes = sum(map(differing_bytes, first.numpy(), expected))
    result.compared_bytes = sum(image.size for image in expected[: len(first)])
    yield result
