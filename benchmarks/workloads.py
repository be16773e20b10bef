"""What is measured on files, and against whom."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sized
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from benchmarks import contenders, peers, verify
from benchmarks.clips import write_hlg, write_mjpeg, write_mpeg4
from benchmarks.measure import OURS, YOLOV5, Bench, Result
from benchmarks.media import (
    DISTINCT_FILES,
    FULL_HD,
    LOOP_FRAMES,
    MIXED_PHOTOS,
    SMALL,
    ULTRA_HD,
    Footage,
    Media,
    Photo,
)
from benchmarks.race import BATCHES, STOCK_DALI, TUPLES, Race, first_pass
from yolo_dali import LoadImages, fn
from yolo_dali.cli import plain_opencv, samples
from yolo_dali.cli.comparison import differing_bytes
from yolo_dali.device.card import card_of

LONG_FRAMES, MEMORY_FRAMES = 12_000, 1800
TILES = [(x, y, x + 1440, y + 1200) for y in (0, 960) for x in (0, 1200, 2400)]
WITHOUT_ORIGINALS = f"{OURS} originals=False"


def own_files(bench: Bench, source: str) -> Iterator[Result]:
    with LoadImages(source, device=bench.device) as loader:
        files = loader.files
        next(loader, None)
        decoder_name = next((decoder.name for decoder in loader.decoders.values()), "opencv")
    return Race(bench, "your files", Footage(files, files)).everyone(decoder_name)


def full_hd(bench: Bench, media: Media) -> Iterator[Result]:
    race = Race(bench, "1080p H.264", media.long_video(FULL_HD, LONG_FRAMES))
    yield from race.as_fits_the_device("nvdec")
    if bench.on_gpu:
        yield race.our_batches(WITHOUT_ORIGINALS, originals=False)
        yield race.our_batches(f"{WITHOUT_ORIGINALS}, 1 GiB", originals=False, memory_budget=2**30)
        busy = race.measure(
            f"{OURS} with a busy consumer", partial(contenders.busy_consumer, race.footage.files, bench.device)
        )
        busy.notes["x our own"] = busy.frames_per_second / race.rates[BATCHES]
        yield busy


def ultra_hd(bench: Bench, media: Media) -> Iterator[Result]:
    race = Race(bench, "4K H.264", media.long_video(ULTRA_HD, 2400))
    yield from race.as_fits_the_device("nvdec")
    if bench.on_gpu:
        yield race.our_batches(WITHOUT_ORIGINALS, originals=False)


def small_frames(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "432p H.264", media.long_video(SMALL, 24_000)).as_fits_the_device("nvdec")


def short_clips(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "two-second 720p clips", media.short_clips(200)).as_fits_the_device("nvdec")


def ten_bits(bench: Bench, media: Media) -> Iterator[Result]:
    race = Race(bench, "1080p 10-bit HEVC", media.long_video(FULL_HD, LONG_FRAMES, bits=10))
    yield race.measure(YOLOV5, partial(contenders.yolov5_loop, race.footage.files), bench.on_gpu)
    if card := card_of(bench.device):
        yield race.ceiling(race.footage.files[0], card)
    yield race.our_batches(BATCHES)


def mjpeg(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "1080p MJPEG", media.looped(write_mjpeg, ".avi", 4800)).briefly()


def hlg(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "1080p HLG", media.looped(write_hlg, ".mov", 2400)).briefly()


def mpeg4(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "1080p MPEG-4", media.looped(write_mpeg4, ".mp4", 7200, loop_frames=36)).briefly()


def mpeg4_clips(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "two-second 240p MPEG-4 clips", media.small_mpeg4_clips(100)).briefly()


def coco(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "JPEGs of COCO's shapes", media.coco(20_000)).briefly(in_order=False)


def photos(bench: Bench, media: Media) -> Iterator[Result]:
    return Race(bench, "1080p JPEGs", media.photos(6000)).everyone("nvjpeg")


def small_photos(bench: Bench, media: Media) -> Iterator[Result]:
    footage = media.photos(20_000, [Photo((480, 640))] * DISTINCT_FILES)
    return Race(bench, "640x480 JPEGs", footage).against_peers("nvjpeg")


def mixed_photos(bench: Bench, media: Media) -> Iterator[Result]:
    footage = media.photos(2000, MIXED_PHOTOS)._replace(auto=False)
    return Race(bench, "mixed JPEGs, auto=False", footage).against_peers("nvjpeg")


def photos_for_opencv(bench: Bench, media: Media) -> Iterator[Result]:
    for workload, kind in (
        ("1080p PNGs", Photo(suffix=".png")),
        ("1080p progressive JPEGs", Photo(is_progressive=True)),
    ):
        yield from Race(bench, workload, media.photos(800, [kind] * DISTINCT_FILES)).against_peers("opencv")


def sampling(bench: Bench, media: Media) -> Iterator[Result]:
    """Counts the source's frames, not the wanted ones, so that the rates compare per source second."""
    footage = media.long_video(FULL_HD, LONG_FRAMES)

    def source_frames(interval: float, step: int) -> contenders.Counts:
        for count in contenders.our_batches(footage.files, bench.device, interval=interval):
            yield count * step if count > 0 else count

    for interval in (0.5, 10):
        step = round(interval * samples.FPS)
        result = bench.measure(
            "1080p source frames", f"{OURS} interval={interval}", partial(source_frames, interval, step)
        )
        expected = itertools.islice(footage.expected(), 0, None, step)
        counts = verify.in_batches(footage.files, bench.device, expected, interval=interval)
        result.differing_bytes, result.compared_bytes = counts
        yield result


def span(bench: Bench, media: Media) -> Iterator[Result]:
    footage = media.long_video(FULL_HD, 600 * samples.FPS)
    seconds = len(footage.made_of) * LOOP_FRAMES / samples.FPS
    first, count = round(seconds * samples.FPS * 0.49), min(round(seconds / 2), 10) * samples.FPS
    limits: dict[str, Any] = {"start": (first - 0.5) / samples.FPS, "end": (first + count - 0.5) / samples.FPS}
    run = partial(contenders.our_batches, footage.files, bench.device)
    yield (whole := bench.measure("ten minutes of 1080p", BATCHES, run))
    part = bench.measure(whole.workload, f"{OURS} on ten seconds in the middle", partial(run, **limits))
    part.notes["x the full pass's time"] = (
        count / part.frames_per_second * whole.frames_per_second / seconds / samples.FPS
    )
    expected = itertools.islice(footage.expected(), first, first + count)
    part.differing_bytes, part.compared_bytes = verify.in_batches(footage.files, bench.device, expected, **limits)
    yield part


def tiles(bench: Bench, media: Media) -> Iterator[Result]:
    """Counts frames, not tiles."""
    footage = media.long_video(ULTRA_HD, 2400)

    def tiled() -> contenders.Counts:
        images = 0
        for count in contenders.our_batches(footage.files, bench.device, crops=TILES):
            frames, images = divmod(images + count, len(TILES)) if count > 0 else (count, 0)
            yield frames

    whole = bench.measure("4K H.264 in tiles", BATCHES, partial(contenders.our_batches, footage.files, bench.device))
    yield whole
    result = bench.measure(whole.workload, f"{OURS} with six tiles", tiled)
    result.notes["x our own"] = result.frames_per_second / whole.frames_per_second
    loop = footage.made_of[:1]
    pictures = (picture[y1:y2, x1:x2] for picture in plain_opencv.frames(loop[0]) for x1, y1, x2, y2 in TILES)
    expected = ((plain_opencv.model_input(picture), picture) for picture in pictures)
    result.differing_bytes, result.compared_bytes = verify.in_batches(loop, bench.device, expected, crops=TILES)
    yield result


def cut_out(bench: Bench, media: Media) -> Iterator[Result]:
    """Counts boxes: of 32 to 400 pixels a side, on a batch of frames, to the size that re-identification takes."""
    with LoadImages(media.clip(FULL_HD, LOOP_FRAMES), device=bench.device) as loader:
        batch = next(loader.batches(media.scaled(contenders.BATCH)))
    random, count, size_hw = np.random.default_rng(0), media.scaled(1000), (256, 128)
    index, sides = random.integers(len(batch), size=count), random.integers(32, 400, (count, 2))
    corners = random.integers(0, FULL_HD[::-1] - sides)
    boxes = torch.from_numpy(np.hstack([corners, corners + sides])).float().to(bench.device)

    def theirs() -> list[np.ndarray]:
        pictures, rows = [frame.copy() for frame in batch.originals], zip(index, boxes.int().tolist(), strict=True)
        return [cv2.resize(pictures[at][y1:y2, x1:x2], size_hw[::-1]) for at, (x1, y1, x2, y2) in rows]

    def ours() -> torch.Tensor:
        cut = batch.cut_out(boxes, index, size_hw)
        cut[0, 0, 0, 0].item()  # Waits for it.
        return cut

    def calls(cut: Callable[[], Sized]) -> contenders.Counts:
        while True:
            yield len(cut())

    workload = "boxes cut out of 1080p"
    yield (peer := bench.measure(workload, "downloads and cv2.resize", partial(calls, theirs), sampled=True))
    result = bench.measure(workload, f"{OURS} cut_out", partial(calls, ours), sampled=True)
    result.notes[f"x {peer.contender}"] = result.frames_per_second / peer.frames_per_second
    actual, expected = ours().flip(1).permute(0, 2, 3, 1).cpu().numpy(), np.stack(theirs())
    result.differing_bytes, result.compared_bytes = differing_bytes(actual, expected), expected.size
    yield result


def requests(bench: Bench, media: Media) -> Iterator[Result]:
    """As a server would: a new loader for each upload, until its image is on the device and the loader is closed."""
    uploads = [Path(file).read_bytes() for file in Media(media.folder, 1).photos(DISTINCT_FILES).files]

    def theirs(data: bytes) -> torch.Tensor:
        picture: Any = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        return torch.from_numpy(plain_opencv.model_input(picture)).to(bench.device)

    def ours(data: bytes) -> torch.Tensor:
        with LoadImages(data, device=bench.device) as loader:
            return next(loader.batches(1)).images[0]

    def calls(load: Callable[[bytes], torch.Tensor]) -> contenders.Counts:
        for data in itertools.cycle(uploads):
            load(data)[0, 0, 0].item()
            yield 1

    race = Race(bench, "one 1080p JPEG from memory", Footage((), ()))
    yield race.measure(YOLOV5, partial(calls, theirs), sampled=True)
    result = race.measure(f"{OURS}, a loader for each", partial(calls, ours), sampled=True)
    actual, expected = (torch.stack(list(map(load, uploads))).cpu().numpy() for load in (ours, theirs))
    result.differing_bytes, result.compared_bytes = differing_bytes(actual, expected), expected.size
    yield result


def single_files(bench: Bench, media: Media) -> Iterator[Result]:
    """From making the loader to having closed it."""

    def closed(footage: Footage) -> contenders.Counts:
        yield from (count for count in contenders.our_tuples(footage.files, bench.device) if count > 0)

    for workload, make in (("one photo", media.photos), ("one 2 s clip", media.short_clips)):
        footage = make(1)
        race = Race(Bench(bench.device, 5 * bench.repeats), workload, footage)
        yield race.measure(YOLOV5, partial(contenders.yolov5_loop, footage.files))
        ours = race.measure(TUPLES, partial(closed, footage))
        ours.notes |= first_pass(footage.files, bench.device)
        ours.differing_bytes, ours.compared_bytes = verify.in_tuples(footage.files, bench.device, footage.expected())
        yield ours


def memory(bench: Bench, media: Media) -> Iterator[Result]:
    """A slow consumer lets the look-ahead fill up, which is when memory peaks."""

    def paused(footage: Footage, originals: bool) -> contenders.Counts:
        for index, count in enumerate(contenders.our_batches(footage.files, bench.device, originals=originals)):
            if index == media.scaled(MEMORY_FRAMES // 6 // contenders.BATCH):
                time.sleep(1)
            yield count

    for frames, originals in ((MEMORY_FRAMES, True), (10 * MEMORY_FRAMES, True), (MEMORY_FRAMES, False)):
        contender = f"{OURS if originals else WITHOUT_ORIGINALS}, {media.scaled(frames)} frames"
        run = partial(paused, media.long_video(FULL_HD, frames), originals)
        yield Bench(bench.device, 1).measure("peak memory", contender, run)


def operator(bench: Bench, media: Media) -> Iterator[Result]:
    images = list(samples.scene(FULL_HD, 16))

    def on_host() -> contenders.Counts:
        yield from (len([plain_opencv.model_input(image)]) for image in itertools.cycle(images))

    def in_dali() -> contenders.Counts:
        for outputs in contenders.graph_outputs(fn.letterbox, images, bench.device):
            yield len(contenders.stacked(outputs))

    race = Race(bench, "1080p letterbox alone", Footage((), ()))
    yield race.measure(YOLOV5, on_host, sampled=True)
    ours = race.measure(f"{OURS}.fn.letterbox", in_dali, sampled=True)
    ours.differing_bytes, ours.compared_bytes = verify.in_graph(fn.letterbox, images, bench.device)
    yield ours


def fn_letterbox(bench: Bench, media: Media) -> Iterator[Result]:
    """Times the graphs alone: unlike in `operator`, the outputs stay in DALI's buffers."""
    images = list(samples.scene(FULL_HD, contenders.BATCH))

    def counts(graph: Callable[[Any], Any]) -> contenders.Counts:
        yield from map(len, contenders.graph_outputs(graph, images, bench.device))

    def measured(contender: str, graph: Callable[[Any], Any]) -> Result:
        result = bench.measure("1080p letterbox in a DALI graph", contender, partial(counts, graph), sampled=True)
        result.differing_bytes, result.compared_bytes = verify.in_graph(graph, images, bench.device)
        return result

    yield (peer := measured(STOCK_DALI, peers.stock_letterbox_of_1080p))
    ours = measured(f"{OURS}.fn.letterbox", fn.letterbox)
    ours.notes[f"x {STOCK_DALI}"] = ours.frames_per_second / peer.frames_per_second
    yield ours


ALL: dict[str, Callable[[Bench, Media], Iterator[Result]]] = {
    "memory": memory,  # First, while the process is still small.
    "1080p": full_hd,
    "4k": ultra_hd,
    "432p": small_frames,
    "clips": short_clips,
    "10-bit": ten_bits,
    "hlg": hlg,
    "mjpeg": mjpeg,
    "mpeg4": mpeg4,
    "mpeg4-clips": mpeg4_clips,
    "jpeg": photos,
    "small-jpeg": small_photos,
    "mixed-jpeg": mixed_photos,
    "coco": coco,
    "other-images": photos_for_opencv,
    "interval": sampling,
    "span": span,
    "tiles": tiles,
    "cut-out": cut_out,
    "requests": requests,
    "single": single_files,
    "operator": operator,
    "fn-letterbox": fn_letterbox,
}
