"""One set of files, read by us and by each peer that can."""

from __future__ import annotations

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from yolo_dali.cli.bench import contenders, peers, verify
from yolo_dali.cli.bench.measure import OURS, YOLOV5, Bench, Result, Run
from yolo_dali.cli.bench.media import Footage
from yolo_dali.cli.difference import differing_bytes
from yolo_dali.decoders.nvdec_session import video_limits
from yolo_dali.device.card import Card, card_of
from yolo_dali.sources.finding import kind_of

BATCHES, TUPLES = f"{OURS} batches(32)", f"{OURS} NumPy tuples"
POOL, STOCK_DALI = "OpenCV on a thread pool", "stock DALI"
RIVALS = ("ceiling", "torchcodec on threads", STOCK_DALI, POOL)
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

    def against_peers(self, engine: str) -> Iterator[Result]:
        yield from self._peers(engine)
        yield self.our_batches(BATCHES)

    def everyone(self, engine: str) -> Iterator[Result]:
        """Also our first pass, and our tuples."""
        files, device = self.footage.files, self.bench.device
        yield from self._peers(engine)
        batches = self.our_batches(BATCHES)
        batches.notes |= first_pass(files, device)
        yield batches
        tuples = self.measure(TUPLES, partial(contenders.our_tuples, files, device))
        tuples.differing_bytes, tuples.compared_bytes = verify.in_tuples(files, device, self.footage.expected())
        yield tuples

    def our_batches(self, name: str, **settings: Any) -> Result:
        files, device = self.footage.files, self.bench.device
        settings |= {"auto": self.footage.auto}
        result = self.measure(name, partial(contenders.our_batches, files, device, **settings))
        counts = verify.in_batches(files, device, self.footage.expected(), **settings)
        result.differing_bytes, result.compared_bytes = counts
        return result

    def ceiling(self, video: str, card: Card) -> Result:
        return self.measure("ceiling", partial(contenders.nvdec_ceiling, video, card), sampled=True)

    def measure(self, name: str, run: Run, sampled: bool = False) -> Result:
        result = self.bench.measure(self.workload, name, run, sampled)
        rate = self.rates[name] = result.frames_per_second
        result.times_yolov5 = rate / self.rates.get(YOLOV5, rate)
        if result.is_ours:
            result.notes = {f"x {peer}": rate / self.rates[peer] for peer in RIVALS if peer in self.rates}
        return result

    def _peers(self, engine: str) -> Iterator[Result]:
        """`engine` names the decoder that a GPU gives these files."""
        # Where we use OpenCV too, all run at a like pace, so the pool is timed as we are.
        (files, _, auto), sampled = self.footage, self.bench.on_gpu
        yield self.measure(YOLOV5, partial(contenders.yolov5_loop, files, auto), sampled)
        yield self.measure(POOL, partial(contenders.opencv_pool, files, auto), sampled and engine != "opencv")
        if engine == "nvdec":
            yield from self._video_peers([file for file in files if kind_of(file) == "video"])
        elif engine == "nvjpeg" and self.bench.on_gpu:
            images = [file for file in files if kind_of(file) == "image"]
            yield from self._gpu_peer(STOCK_DALI, partial(peers.stock_dali_on_images, auto=auto), images)

    def _gpu_peer(
        self, name: str, loader: Callable[[Sequence[str], torch.device], peers.Batches], files: Sequence[str]
    ) -> Iterator[Result]:
        if (first := peers.first_batch(name, batches := partial(loader, files, self.bench.device))) is None:
            return
        result = self.measure(name, partial(peers.counted, batches), sampled=True)
        expected = [frame[0] for frame in itertools.islice(verify.read_expected(files, self.footage.auto), 8)]
        result.differing_bytes = sum(map(differing_bytes, first.numpy(), expected))
        result.compared_bytes = sum(image.size for image in expected[: len(first)])
        yield result

    def _video_peers(self, videos: Sequence[str]) -> Iterator[Result]:
        device = self.bench.device
        if not (card := card_of(device)):
            return
        yield self.ceiling(videos[0], card)
        yield from self._gpu_peer(STOCK_DALI, peers.stock_dali, videos)
        yield from self._gpu_peer("PyNvVideoCodec", peers.pynvvideocodec, videos)
        yield from self._gpu_peer("torchcodec", peers.torchcodec, videos)
        if "torchcodec" in self.rates:
            threads = video_limits(card, "h264").decoders
            yield self.measure("torchcodec on threads", partial(peers.torchcodec_on_threads, videos, device, threads))
