"""What has been released keeps working. Additions pass; add them here once they are released too."""

import argparse
import inspect
import re
import sys
import tomllib
from operator import attrgetter

import pytest
import torch

import yolo_dali
from benchmarks import main as benchmarks
from harness import corpus
from tests.detect.spots import Spots, picture
from tests.support import REPOSITORY
from yolo_dali.cli.flags import COMMANDS

NAMES = """IMG_FORMATS VID_FORMATS Batch Detector FallbackError Frame LoadImages LoadScreenshots LoadStreams Replay fn
    letterbox release"""
# fmt: off
SIGNATURES = {
    "LoadImages": lambda path, img_size=640, stride=32, auto=True, transforms=None, vid_stride=1, *, device=None,
        output="numpy", fallback=True, interval=None, shard_id=0, num_shards=1, memory_budget=None,
        on_error="raise", start=None, end=None: ...,
    "LoadImages.batches": lambda self, size, dtype=torch.uint8, *, originals=True, crops=None, in_order=True: ...,
    "Batch.cut_out": lambda self, boxes_xyxy, index, size_hw: ...,
    "Detector": lambda weights, img_size=None, conf_thres=None, iou_thres=None, max_det=None, *, classes=None,
        agnostic_nms=None, augment=False, half=False, dnn=False, data=None, device=None, yolov5=None: ...,
    "Detector.__call__": lambda self, source, *, originals=None, **settings: ...,
    "Replay": lambda model, *, width=8: ...,
    "Replay.__call__": lambda self, images, **options: ...,
    "release": lambda: ...,
    "LoadImages.close": lambda self: ...,
    "LoadStreams": lambda sources="file.streams", img_size=640, stride=32, auto=True, transforms=None, vid_stride=1, *,
        device=None, output="numpy", fallback=True, buffer=False, timeout=10.0, on_error="raise": ...,
    "LoadStreams.batches": lambda self, dtype=torch.uint8, *, include="live", crops=None: ...,
    "LoadStreams.add": lambda self, source, *, name=None: ...,
    "LoadStreams.remove": lambda self, name: ...,
    "LoadStreams.close": lambda self: ...,
    "LoadScreenshots": lambda source, img_size=640, stride=32, auto=True, transforms=None, *, device=None,
        output="numpy": ...,
    "LoadScreenshots.close": lambda self: ...,
    "Batch": lambda images, paths, frame_numbers, timestamps, geometries, originals: ...,
    "Batch.to_source": lambda self, boxes_xyxy, index: ...,
    "Frame.copy": lambda self: ...,
    "Frame.tensor": lambda self: ...,
    "letterbox": lambda im, new_shape=(640, 640), color=(114, 114, 114), auto=True,
        scaleFill=False, scaleup=True, stride=32: ...,  # noqa: N803
    "fn.letterbox": lambda images, img_size=640, stride=32, auto=True, *, return_geometry=False, shape=None: ...,
}
# fmt: on
EVERY_LOADER = "img_size stride auto transforms device mode __iter__ __next__ __enter__ __exit__"
COMMAND_LINES = {
    "demo": "--device cpu --out o",
    "check": "source --img-size 320 --device cpu --json --out o --generated --require-gpu --junit j --stride 8 "
    "--no-auto --vid-stride 2 --interval 1 --start 1 --end 2 --output torch --shard-id 0 --num-shards 1 "
    "--memory-budget 9 --batch 2 --dtype float16 --no-originals",
    "run": "--replay script.py --its own",
    "detect": "--yolov5 d --weights w --source s --data d --imgsz 1 --img 1 --img-size 1 --conf-thres 1 --iou-thres 1 "
    "--max-det 1 --classes 1 --device 0 --vid-stride 1 --save-format 1 --line-thickness 1 --project p --name n "
    "--save-txt --save-conf --save-csv --save-crop --nosave --view-img --agnostic-nms --augment --exist-ok "
    "--hide-labels --hide-conf --half --dnn --save-table --resume --interval 1 --start 1 --end 2 --video-codec c",
    "doctor": "--device cuda",
    "bench": "source --repeats 2 --device cpu --out o",
}
# CHANGELOG.md sends these flags of `yolo-dali bench` to `python -m benchmarks`.
BENCHMARKS = """--repeats 2 --scale 0.5 --device cpu --out o --only memory 1080p 4k 432p clips 10-bit jpeg small-jpeg
    mixed-jpeg other-images interval span tiles requests single operator cameras"""


def lacks(instance, names):
    return [name for name in names.split() if not hasattr(instance, name)]


def test_names():
    assert set(NAMES.split()) <= set(yolo_dali.__all__)
    assert not lacks(yolo_dali, NAMES)
    assert issubclass(yolo_dali.FallbackError, RuntimeError)
    assert " ".join(yolo_dali.IMG_FORMATS) == "bmp dng jpeg jpg mpo png tif tiff webp pfm"
    assert " ".join(yolo_dali.VID_FORMATS) == "asf avi gif m4v mkv mov mp4 mpeg mpg ts wmv"


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    released = inspect.signature(SIGNATURES[name]).parameters
    current = inspect.signature(attrgetter(name)(yolo_dali)).parameters
    by_position = [(p.name, p.kind) for p in released.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    assert [(p.name, p.kind) for p in current.values()][: len(by_position)] == by_position
    assert released.keys() <= current.keys()
    defaults = {p.name: p.default for p in released.values() if p.default is not p.empty}
    assert {key: current[key].default for key in defaults} == defaults
    assert [p.name for p in current.values() if p.name not in released and p.default is p.empty] == []


def test_attributes_of_files_and_batches(tmp_path):
    with yolo_dali.LoadImages(corpus.video(tmp_path / "v.mp4"), 64, device="cpu") as loader:
        next(loader)
        own = "files nf video_flag count frame frames cap orientation vid_stride timestamp decoders skipped __len__"
        assert not lacks(loader, f"{EVERY_LOADER} {own} total_frames")
        assert not lacks(*loader.decoders.values(), "name reason from_frame")
        batch = next(loader.batches(2))
    assert not lacks(batch, "images paths frame_numbers timestamps geometries originals fps __len__")
    assert not lacks(batch.geometries[0], "source_hw resized_hw output_hw scale_xy left top origin_xy")
    assert not lacks(batch.originals[0], "shape dtype ndim __array__")


def test_attributes_of_detections(yolov5):
    with yolo_dali.Detector(Spots(), 64, yolov5=yolov5.root)(picture((48, 64), [])) as results:
        assert not lacks(next(results), "path frame_number timestamp fps size_hw boxes original")
        assert not lacks(results, "skipped damaged loader close")


def test_attributes_of_streams(long_clip):
    with yolo_dali.LoadStreams(str(long_clip), 64, device="cpu") as loader:
        assert not lacks(loader, f"{EVERY_LOADER} sources imgs fps frames rect count vid_stride cameras __len__")
        assert not lacks(loader.cameras[0], "name connected fresh age_seconds decoded dropped reconnects decoder error")
        loader.sources, loader.fps = ["door"], [25]
        assert (next(loader)[0], loader.fps) == (["door"], [25])


def test_attributes_of_screenshots(monkeypatch):
    screen = argparse.Namespace(monitors=[{"left": 0, "top": 0, "width": 64, "height": 48}], close=lambda: None)
    monkeypatch.setitem(sys.modules, "mss", argparse.Namespace(mss=lambda: screen))
    with yolo_dali.LoadScreenshots("screen", device="cpu") as loader:
        assert not lacks(loader, f"{EVERY_LOADER} screen sct left top width height monitor frame")


@pytest.mark.parametrize("command", COMMAND_LINES)
def test_commands_and_flags(command):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    COMMANDS[command].add_arguments(parser)
    assert parser.parse_known_args(COMMAND_LINES[command].split())[1] == []


def test_the_benchmarks_take_the_flags_that_moved():
    assert benchmarks.make_parser().parse_known_args(BENCHMARKS.split())[1] == []


def test_the_package_takes_its_version_from_the_module():
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    assert settings["tool"]["hatch"]["version"] == {"path": "yolo_dali/__init__.py"}
    assert re.match(r"\d+\.\d+\.\d+", yolo_dali.__version__)
    assert settings["project"]["scripts"]["yolo-dali"]
    assert {"screen", "youtube"} <= set(settings["project"]["optional-dependencies"])


@pytest.mark.parametrize("name", [name for name in yolo_dali.__all__ if not name.endswith("FORMATS")])
def test_help_stands_alone(name):
    thing = yolo_dali.fn.letterbox if name == "fn" else getattr(yolo_dali, name)
    text = f"{thing.__doc__} {thing.__init__.__doc__}"
    assert thing.__doc__
    assert "docs/" not in text
    if name not in ("FallbackError", "Frame"):  # Users make neither.
        named = list(inspect.signature(thing).parameters)[name in ("fn", "letterbox", "Replay") :]
        assert [argument for argument in named if argument[0] != "_" and argument not in text] == []
