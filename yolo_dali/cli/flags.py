"""Each command's flags and help. This module imports nothing slow, so that `--help` is instant."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

NOT_PROVED = 3
MAX_FRAMES, MAX_FRAMES_OF_BOXES = 32, 1024
DETECT_SWITCHES = {
    "--save-txt": "write a label file for each frame with boxes",
    "--save-conf": "add the scores to the label files",
    "--save-csv": "write predictions.csv",
    "--save-table": "write detections.csv, with each box's file, frame, time, class and corners",
    "--save-json": "write detections.json in COCO's dataset format, and the detections.csv that it is made from",
    "--keep-folders": "mirror the sources' folders among the results, even if no names clash",
    "--save-crop": "write each box as a picture",
    "--nosave": "write no annotated images or videos",
    "--view-img": "show the results in a window",
    "--agnostic-nms": "let boxes of different classes suppress each other",
    "--augment": "run the model at several scales, frame by frame",
    "--exist-ok": "write into PROJECT/NAME even if it exists: a file's results are replaced, and a camera's go on",
    "--hide-labels": "draw no captions",
    "--hide-conf": "draw no scores",
    "--half": "run the model in fp16",
    "--dnn": "run an ONNX model with OpenCV",
}
UNSUPPORTED_SWITCHES = ("--visualize", "--update")
SIZE = "the input size, or height and width"
DEVICE = "cpu, cuda or cuda:N (default: a GPU if there is one)"
YOLOV5 = "the folder of your YOLOv5 (default: the current folder, or the package)"

Add = Callable[..., object]


def _detect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--yolov5", type=Path, metavar="DIR", help=YOLOV5)
    add("--weights", nargs="+", help="a YOLOv5 model, exported or not, or an Ultralytics .pt (default: detect.py's)")
    add("--source", help="a file, folder, pattern, .txt list, camera, .streams list or `screen` (default: detect.py's)")
    add("--data", help="a dataset's YAML, for the class names of an exported model")
    add("--imgsz", "--img", "--img-size", nargs="+", type=int, help=f"{SIZE} (default: 640, or an Ultralytics model's)")
    _thresholds(add)
    add("--max-det", type=int, help="the most boxes in a frame (default: 1000, or 300 for Ultralytics)")
    add("--classes", nargs="+", type=int, help="keep only these classes")
    add("--device", default="", help="cpu, a GPU's number, or for torchrun a list like 0,1 (default: a GPU, if any)")
    _sampling(add)
    add("--video-codec", default="libx264", help="FFmpeg's encoder for saved videos")
    add("--segment", type=float, default=3600, metavar="SECONDS", help="how often a camera's video starts a new file")
    add("--resume", nargs="?", const=True, metavar="DIR", help="finish the stopped run in DIR (default: PROJECT/NAME)")
    add("--save-format", type=int, choices=(0, 1), default=0, help="0 labels a box by centre and size, 1 by corners")
    add("--line-thickness", type=int, default=3, help="the width of the boxes' outlines, in pixels")
    add("--project", help="results go to PROJECT/NAME (default: detect.py's runs/detect)")
    add("--name", default="exp", help="the run's folder, which is numbered if it exists")
    for switch, meaning in DETECT_SWITCHES.items():
        add(switch, action="store_true", help=meaning)
    for switch in UNSUPPORTED_SWITCHES:
        add(switch, action="store_true", help="not supported")


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=DEVICE)
    parser.add_argument("--out", type=Path, default=Path("yolo-dali-demo"), help="the folder for the demo's files")


def _check(parser: argparse.ArgumentParser) -> None:
    add: Add = parser.add_argument
    add("source", nargs="?", help="a file, a folder, a pattern or a .txt list")
    add("--generated", action="store_true", help="check generated videos and photos of many aspect ratios")
    add("--require-gpu", action="store_true", help=f"exit with {NOT_PROVED} unless the GPU decoded each video and JPEG")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--junit", type=Path, metavar="FILE", help="also write a JUnit XML report")
    add("--out", type=Path, default=Path("yolo-dali-check"), help="the folder for pictures and generated files")

    add = parser.add_argument_group("the arguments of LoadImages").add_argument
    add("--img-size", nargs="+", default=["640"], metavar="N", help=SIZE)
    _padding(add)
    _sampling(add)
    add("--device", help=DEVICE)
    add("--output", choices=("numpy", "torch"), default="numpy", help="arrays, or tensors on the device")
    add("--shard-id", type=int, default=0, metavar="N", help="which share of the files to take")
    add("--num-shards", type=int, default=1, metavar="N", help="how many shares there are")
    add("--memory-budget", type=int, metavar="BYTES", help="memory for reading ahead (default: 1/4 of the free)")

    add = parser.add_argument_group("the arguments of batches()").add_argument
    add("--batch", type=int, metavar="N", help="read in batches of this size")
    add("--dtype", choices=("uint8", "float16", "float32"), default="uint8", help="the type of a batch's images")
    add("--no-originals", dest="originals", action="store_false", help="neither keep nor compare the full-size frames")


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--replay",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="run the model ahead of the loop, and write videos on a thread; --no-replay only swaps the loaders",
    )
    add("--video-codec", metavar="CODEC", help="save videos with this encoder, such as libx264, on all cores")
    add("script", type=Path, help="detect.py, segment/predict.py, classify/predict.py, or a program that imports one")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")


def _triton(parser: argparse.ArgumentParser) -> None:
    add: Add = parser.add_argument
    add("repository", type=Path, metavar="REPOSITORY", help="Triton's model repository, which is made if it is new")
    add("--name", default="yolo_dali", help="the model's name")
    add("--root", metavar="DIR", help="let clients name the files under this folder (default: they send bytes)")
    add("--img-size", nargs="+", type=int, default=[640], metavar="N", help=SIZE)
    add(
        "--max-frames",
        type=int,
        metavar="N",
        help=f"the most frames in a reply (default: as many images as fit into 20 MB, up to {MAX_FRAMES}; "
        f"with --weights, {MAX_FRAMES_OF_BOXES})",
    )
    _padding(parser.add_argument_group("for images").add_argument)

    add = parser.add_argument_group("for boxes").add_argument
    add("--weights", type=Path, metavar="W", help="reply with this YOLOv5 or Ultralytics model's boxes, not images")
    add("--yolov5", type=Path, metavar="DIR", help=YOLOV5)
    _thresholds(add)
    add("--half", action="store_true", help=DETECT_SWITCHES["--half"])


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda or cuda:N (default: the current GPU)")


def _bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", help="a sample of your files, which is read several times (default: generated footage)")
    add("--repeats", type=int, default=3, help="how many timed runs to take the median of")
    add("--device", help=DEVICE)
    add("--out", type=Path, default=Path("yolo-dali-bench"), help="the folder for bench.json")


def _thresholds(add: Add) -> None:
    add("--conf-thres", type=float, help="the score that a box must pass (default: 0.25)")
    add("--iou-thres", type=float, help="the overlap that suppresses a box (default: 0.45, or 0.7 for Ultralytics)")


def _padding(add: Add) -> None:
    add("--stride", type=int, default=32, metavar="N", help="the model's stride")
    add("--no-auto", dest="auto", action="store_false", help="pad to the full --img-size, as exported models need")


def _sampling(add: Add) -> None:
    add("--vid-stride", type=int, default=1, metavar="N", help="take every n-th frame")
    add("--interval", type=float, metavar="SECONDS", help="take one frame every so many seconds")
    add("--start", type=float, metavar="SECONDS", help="leave out each video's frames before this time")
    add("--end", type=float, metavar="SECONDS", help="leave out each video's frames from this time on")


class Command(NamedTuple):
    summary: str
    details: str
    example: str
    add_arguments: Callable[[argparse.ArgumentParser], None]


COMMANDS = {
    "detect": Command(
        "detect objects, and write the files that detect.py writes",
        "It takes detect.py's flags, and exits with 1 if a source is skipped or damaged.",
        "--weights yolov5s.pt --source videos --save-txt",
        _detect,
    ),
    "demo": Command(
        "make some clips, load them, and compare their frames with OpenCV's",
        "It writes a contact sheet, and exits with 1 if any byte differs.",
        "--out clips",
        _demo,
    ),
    "check": Command(
        "compare your own files with OpenCV, frame by frame",
        "It exits with 1 if any byte differs.",
        "videos --generated --require-gpu --junit parity.xml",
        _check,
    ),
    "run": Command(
        "run an unedited YOLOv5 script faster, with the same results",
        "It exits with the script's status.",
        "--video-codec libx264 detect.py --source videos",
        _run,
    ),
    "triton": Command(
        "write a model for a Triton server",
        "The model takes a file's bytes or its path, and replies with letterboxed frames or their boxes.",
        "models --root /videos --weights yolov5s.pt",
        _triton,
    ),
    "doctor": Command(
        "show whether this machine can decode on a GPU, and what it lacks",
        "It decodes a tiny clip, and exits with 1 if video cannot be decoded on a GPU.",
        "--device cuda:0",
        _doctor,
    ),
    "bench": Command(
        "time YOLOv5's loader and yolo_dali's on your files",
        "It also compares the frames, and exits with 1 if they differ. In a clone, `python -m benchmarks` does more.",
        "videos/sample.mp4",
        _bench,
    ),
}
