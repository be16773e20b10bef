"""`yolo-dali demo`: a few clips, compared with OpenCV, and a contact sheet."""

import argparse
import time

import cv2
import numpy as np
import torch

from yolo_dali import LoadImages, letterbox
from yolo_dali.cli import comparison, samples
from yolo_dali.cli.comparison import LoaderSettings, compare
from yolo_dali.cli.reports import print_table
from yolo_dali.runtime import arguments

CLIPS_HW = {"landscape": (720, 1280), "portrait": (854, 480), "square": (500, 500), "ultra-wide": (350, 1400)}
FRAMES = 60
TILE = 256


def execute(options: argparse.Namespace) -> int:
    device = arguments.device(options.device)
    print("Device:", torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU")
    options.out.mkdir(parents=True, exist_ok=True)
    rows: list[tuple[object, ...]] = [("clip", "source", "letterbox", "decoder", "frames/s", "differing bytes")]
    tiles, verdicts = [], []
    for seed, (name, (height, width)) in enumerate(CLIPS_HW.items()):
        path = samples.write_h264(options.out / f"{name}.mp4", samples.scene((height, width), FRAMES, seed))
        (verdict,) = compare(str(path), LoaderSettings(device=options.device), options.out / f"{name}-difference")
        verdicts.append(verdict)
        start = time.perf_counter()
        with LoadImages(path, device=options.device) as loader:
            images = [item[1] for item in loader]
        rate = round(len(images) / (time.perf_counter() - start))
        sizes = f"{width}x{height}", f"{images[0].shape[2]}x{images[0].shape[1]}"
        rows.append((name, *sizes, verdict.decoder, rate, verdict.differing_bytes))
        tiles.append(_tile(images[0], " to ".join(sizes)))
    print_table(rows)
    if not any(verdict.is_proved for verdict in verdicts):
        print("Both sides ran on the CPU, so nothing was proved about the GPU. `yolo-dali doctor` says why.")
    print("Contact sheet:", comparison.write_png(options.out / "contact-sheet.png", np.hstack(tiles)))
    return 0 if all(verdict.matches for verdict in verdicts) else 1


def _tile(image: np.ndarray, caption: str) -> np.ndarray:
    white = (255, 255, 255)
    tile = letterbox(comparison.as_bgr(image), TILE, white, auto=False)[0]
    tile = cv2.copyMakeBorder(tile, 8, 32, 8, 8, cv2.BORDER_CONSTANT, value=white)
    return cv2.putText(tile, caption, (40, TILE + 30), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (40, 40, 40), 1, cv2.LINE_AA)
