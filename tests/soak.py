"""Long runs that look for leaks: python -m tests.soak files [TIMES] | folder | cameras [SECONDS] | fleet [CAMERAS]

Each prints its resources as it goes, and exits with 1 if the last round holds more than the early ones.
"""

import contextlib
import ctypes
import gc
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from harness import corpus, emulator
from tests.live import servers
from tests.support import eventually, our_threads
from yolo_dali import LoadImages, LoadStreams, release
from yolo_dali.live.mailbox import Slot

ROUNDS = 10
SLACK = {"host MiB": 64, "GPU MiB": 64, "threads": 4, "descriptors": 4}


def gpu_mib(pid):
    """The process's, or the whole card's where a container hides the process's id from the driver."""
    if not torch.cuda.is_available():
        return 0
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    by_process = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    free, total = torch.cuda.mem_get_info()
    return int(by_process.get(str(pid), (total - free) >> 20))


def resources():
    process = psutil.Process()
    # Garbage that waits for a full collection is no leak, nor are idle decoders, or what glibc's arenas keep.
    gc.collect()
    release()
    ctypes.CDLL(None).malloc_trim(0)
    used = (
        process.memory_info().rss >> 20,
        gpu_mib(process.pid),
        process.num_threads(),
        process.num_fds(),
    )
    return dict(zip(SLACK, used, strict=True))


def files(folder, times="1"):
    """400 clips, 200 bad images and 200 abandoned loaders, so many times over."""
    clips = [corpus.video(folder / f"{n}.mp4", (360, 640), 60, options={"g": "30"}, seed=n) for n in range(4)]
    photo = corpus.image(folder / "good.jpg", (480, 640)).read_bytes()
    for index in range(20):
        (folder / f"bad{index}.jpg").write_bytes(photo[: 30 * index])
    for _ in range(int(times) * ROUNDS):
        with LoadImages([*clips * 10, *folder.glob("*.jpg")], 320, on_error="skip") as loader:
            assert (sum(1 for _ in loader), len(loader.skipped)) == (2401, 20)
        for _ in range(20):
            next(LoadImages(clips[0], 320))
        eventually(lambda: not our_threads())
        yield ""


def folder(root):
    """100,000 images in one folder."""
    for index in range(100_000):
        if index % 1000 == 0:
            original = corpus.image(root / f"{index}.jpg", (120, 160), seed=index)
        else:
            os.link(original, root / f"{index}.jpg")
    next(LoadImages(original))
    start = time.perf_counter()
    with LoadImages(root, 160) as loader:
        batches = loader.batches(100)
        next(batches)
        print(f"first batch after {time.perf_counter() - start:.2f} s")
        for _ in range(ROUNDS):
            count = sum(map(len, itertools.islice(batches, 1000 // ROUNDS)))
            yield f"{count} more images at {time.perf_counter() - start:.0f} s"


def cameras(folder, seconds="600"):
    """Four RTSP cameras. Every three seconds, one of them is killed and started again."""
    footage = [servers.Footage(folder / f"{codec}.mp4", (360, 640), codec=codec) for codec in ("h264", "hevc")] * 2
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(servers.RtspServer(folder)))
        urls = [server.url(f"cam{index}") for index in range(4)]
        publishers = [stack.enter_context(contextlib.closing(p)) for p in map(servers.publisher, footage, urls)]
        eventually(lambda: all(server.is_publishing(f"cam{index}") for index in range(4)))
        loader, victims = stack.enter_context(LoadStreams(urls, 320)), itertools.cycle(publishers)
        for _ in range(ROUNDS):
            for _ in range(max(int(seconds) // ROUNDS // 3, 1)):
                (victim := next(victims)).close()
                victim.start()
                until = time.monotonic() + 3
                while time.monotonic() < until:
                    for clip, original in zip(footage, next(loader)[2], strict=True):
                        clip.number_of(original)
            eventually(lambda: all(camera.connected for camera in loader.cameras))
            yield f"{sum(camera.reconnects for camera in loader.cameras)} reconnects, {loader.count} exact batches"


def fleet(folder, count="1000", rounds=ROUNDS, device=None):
    """Cameras come and go beside one that stays, ten at a time: eight of H.264, one of MJPEG, and one that is down."""
    h264 = servers.Footage(folder / "h264.mp4", count=12, rate=1)  # FFmpeg studies its first five seconds.
    mjpeg = servers.Footage(folder / "mjpeg.mov", count=4, codec="mjpeg", pix_fmt="yuvj420p")
    kinds = servers.HttpCamera(servers.Footage(folder / "steady.mp4", count=15)), servers.HttpCamera(h264)
    kinds += servers.HastyCamera(h264), servers.HastyCamera(mjpeg, "mpjpeg")
    with contextlib.ExitStack() as stack:
        steady, down, plain, webcam = (stack.enter_context(contextlib.closing(camera)) for camera in kinds)
        down.fault, wave, removed, start = "down", [webcam, *[plain] * 8, down], 0, time.perf_counter()
        loader = stack.enter_context(LoadStreams(steady.url, 128, device=device, on_error="retry"))
        batches, others = loader.batches(), stack.enter_context(ThreadPoolExecutor(1))
        next(batches)
        threads = set(our_threads())
        for _ in range(rounds):
            for _ in range(max(int(count) // rounds // len(wave), 1)):
                names = list(others.map(loader.add, [camera.url for camera in wave]))
                deadline = time.monotonic() + 30
                while not set((batch := next(batches)).paths).issuperset(names[:-1]):
                    assert time.monotonic() < deadline, loader.cameras
                for camera, original in zip([steady, *wave[:-1]], batch.originals, strict=True):
                    camera.footage.number_of(original)
                on_nvdec = sum(camera.decoder.name == "nvdec" for camera in loader.cameras)
                removed += len(list(others.map(loader.remove, names)))
                eventually(lambda: set(our_threads()) <= threads)  # Their decoders are free for the next ten.
            batch = next(batches)
            gc.collect()
            objects = gc.get_objects()
            held = sum(type(thing) is Slot and thing.name in names for thing in objects)
            note = f"{removed} added and removed at {time.perf_counter() - start:.1f} s, {len(objects)} objects"
            del objects
            assert (held, loader.cameras[0].reconnects) == (0, 0)
            yield f"{note}, {on_nvdec} of 11 on NVDEC"


MODES = {"files": files, "folder": folder, "cameras": cameras, "fleet": fleet}


def main(name, *arguments):
    logging.getLogger("yolo_dali").setLevel(logging.ERROR)
    print("on", emulator.install().name)
    readings = []
    with tempfile.TemporaryDirectory() as scratch:
        for note in MODES[name](Path(scratch), *arguments):
            readings.append(resources())
            print(readings[-1], note, flush=True)
    grown = [key for key, slack in SLACK.items() if readings[-1][key] > max(r[key] for r in readings[:3]) + slack]
    print("grown:", grown)
    return bool(grown)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
