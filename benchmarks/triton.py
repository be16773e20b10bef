"""Times the Triton model against the same model on OpenCV's loop: python -m benchmarks.triton

A gRPC client names ten minutes of 1080p H.264, and takes a frame every half second. OpenCV's loop keeps its capture
open between replies, and gets the first quarter. Every image is compared afterwards, and in the ensemble its sum.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.media import FULL_HD, LOOP_FRAMES, Media
from benchmarks.verify import read_expected
from harness import triton_server
from yolo_dali.cli.main import main as command
from yolo_dali.cli.samples import FPS

INTERVAL, CLIENTS = 0.5, 8
ON_OPENCV = """
import itertools, json

import cv2, numpy, torch

from yolo_dali.cli import plain_opencv
from yolo_dali.triton import model


class Loop:
    def answer(self, parameters, content):
        if "first_frame" not in parameters:
            samples = plain_opencv.sampled(cv2.VideoCapture(parameters["path"]), interval=parameters["interval"])
            self.samples = itertools.takewhile(lambda sample: sample.seconds < parameters["end"], samples)
        some = [(number, plain_opencv.model_input(image)) for number, _, image in itertools.islice(self.samples, 32)]
        numbers, images = zip(*some)
        next_frame = torch.tensor([numbers[-1] + 1 if len(some) == 32 else -1])
        images = torch.from_numpy(numpy.stack(images))
        return {"images": images, "frame_numbers": torch.tensor(numbers), "next_frame": next_frame}

    def close(self):
        pass


class TritonPythonModel(model.TritonPythonModel):
    def initialize(self, arguments):
        self._service = Loop()
"""


def timed(
    server: triton_server.Server, model: str, video: str, expected: Sequence[np.ndarray], start: float, end: float
) -> dict[str, Any]:
    """Returns the frames a second, whether all are right, and the share that reached a second model on the GPU."""
    began = time.perf_counter()
    replies = list(server.replies("grpc", model, path=video, interval=INTERVAL, start=start, end=end))
    seconds, numbers = time.perf_counter() - began, np.concatenate([reply["frame_numbers"] for reply in replies])
    is_right = numbers.tolist() == list(range(round(start * FPS), round(end * FPS), round(INTERVAL * FPS)))
    figures = {"frames": len(numbers), "frames/s": round(len(numbers) / seconds, 1)}
    if model == "ensemble":
        sums, on_gpu = np.concatenate([reply["results"] for reply in replies]).T
        is_right &= np.array_equal(sums, np.array([image.sum() for image in expected])[numbers % LOOP_FRAMES])
        figures["share on the GPU"] = on_gpu.mean()
    else:
        images = zip((image for reply in replies for image in reply["images"]), numbers, strict=True)
        is_right &= all(np.array_equal(image, expected[number % LOOP_FRAMES]) for image, number in images)
    return figures | {"right": bool(is_right)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="of video, a multiple of 8")
    seconds = parser.parse_args().seconds
    if not triton_server.find():
        raise SystemExit("this needs a Triton server (see CONTRIBUTING.md)")
    with tempfile.TemporaryDirectory() as name:
        folder, models = Path(name), Path(name, "models")
        (video,), (loop, *_), _ = Media(folder, 1).long_video(FULL_HD, seconds * FPS)
        expected = [image for image, _ in read_expected([loop])]
        command(["triton", str(models), "--root", name])
        triton_server.write_model(models, "opencv", (models / "yolo_dali/config.pbtxt").read_text(), ON_OPENCV)
        triton_server.write_ensemble(models)
        with triton_server.Server(models, folder, "--pinned-memory-pool-byte-size=0") as server:
            report: dict[str, Any] = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"}
            timed(server, "ensemble", video, expected, 0, min(seconds, 60))  # It warms the GPU up.
            for model, end in (("opencv", seconds / 4), ("yolo_dali", seconds), ("ensemble", seconds)):
                report[model] = figures = timed(server, model, video, expected, 0, end)
                figures["ratio"] = round(figures["frames/s"] / report["opencv"]["frames/s"], 2)

            def client(number: int) -> dict[str, Any]:
                limits = number * seconds / CLIENTS, (number + 1) * seconds / CLIENTS
                return timed(server, ("yolo_dali", "ensemble")[number % 2], video, expected, *limits)

            with ThreadPoolExecutor(CLIENTS) as clients:
                each = list(clients.map(client, range(CLIENTS)))
            rate = CLIENTS * min(figures["frames/s"] for figures in each)
            report["eight clients"] = {"frames/s": round(rate, 1), "right": all(figures["right"] for figures in each)}
    print(json.dumps(report))
    raise SystemExit(0 if all(f["right"] for f in report.values() if isinstance(f, dict)) else "the outputs differ")


if __name__ == "__main__":
    main()
