"""Sets up a run from detect.py's flags, and shows how it goes."""

from __future__ import annotations

import contextlib
import functools
import os
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import torch

from yolo_dali.detect import feed, job
from yolo_dali.detect import yolov5 as installed
from yolo_dali.detect.nms import Suppression
from yolo_dali.detect.output import Output, Prepared, warn_of_shared_names
from yolo_dali.detect.progress import Progress
from yolo_dali.detect.ranks import Rank
from yolo_dali.detect.replay import Replay
from yolo_dali.printable import printable

BATCH, DRAWN_BATCH = 32, 8  # Several batches of drawn pictures wait on the host.


@torch.inference_mode()
def detect(options: Namespace) -> None:
    yolov5, rank = installed.load(options.yolov5), Rank()
    for name in ("weights", "source", "data", "project"):
        if getattr(options, name) is None:
            setattr(options, name, installed.default(yolov5, name))
    source = str(options.source)
    kind = feed.kind_of(source)
    options.nosave |= source.endswith(".txt")
    if kind == "download":
        source = str(rank.agreed("source", lambda: Path(yolov5.check_file(source))))
    if kind == "cameras" or options.view_img:
        options.view_img = yolov5.check_imshow(warn=True)

    device = rank.own_card(yolov5.select_device(options.device))
    model = _load_model(yolov5, options, device)
    size_hw = yolov5.check_img_size(options.imgsz, s=model.stride)
    settings = {"stride": model.stride, "auto": model.pt, "vid_stride": options.vid_stride, "device": device}
    frames = (feed.Files if kind in ("files", "download") else feed.Live)(source, rank, img_size=size_hw, **settings)
    with frames.loader:
        wished = Path(options.project, options.name)
        folder = rank.agreed("folder", lambda: yolov5.increment_path(wished, options.exist_ok))
        output = Output(folder, options, yolov5, model.names)
        if rank.index == 0:
            warn_of_shared_names(frames.names)
        model.warmup(imgsz=(1, 3, *size_hw))
        limits = options.conf_thres, options.iou_thres, options.classes, options.agnostic_nms, options.max_det
        size, dtype = DRAWN_BATCH if output.needs_originals else BATCH, torch.half if model.fp16 else torch.float
        progress = Progress(rank, output, frames.total)
        written = job.written(
            progress.timed(frames.batches(size, dtype, output.needs_originals)),
            functools.partial(Replay(model), augment=options.augment),
            Suppression(yolov5.non_max_suppression, *limits),
            output,
        )
        with contextlib.closing(progress), contextlib.closing(written):
            for batch in written:
                progress.count(batch)
                for frame in batch if options.view_img else ():
                    _show(frame)
                    if kind != "cameras":  # Their loader reads the keys, and ends at `q`.
                        cv2.waitKey(1)


def _load_model(yolov5: SimpleNamespace, options: Namespace, device: torch.device) -> Any:
    names = options.weights if isinstance(options.weights, list) else [options.weights]
    # YOLOv5's package asks a server about any relative name, even that of a file.
    weights = [os.path.abspath(name) if os.path.exists(name) else str(name) for name in names]
    try:
        return yolov5.DetectMultiBackend(weights, device, dnn=options.dnn, data=options.data, fp16=options.half)
    except Exception as error:  # Each backend has its own kinds.
        raise ValueError(f"YOLOv5 cannot load {', '.join(weights)}: {error}") from error


def _show(frame: Prepared) -> None:
    assert frame.drawn is not None
    title = printable(str(frame.shot.path))
    cv2.namedWindow(title, cv2.WINDOW_NORMAL)
    cv2.imshow(title, frame.drawn)
