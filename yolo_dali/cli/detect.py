"""`yolo-dali detect`: checks detect.py's flags, and runs the job."""

import argparse
import contextlib

from yolo_dali.cli.flags import UNSUPPORTED_SWITCHES
from yolo_dali.detect.command import detect
from yolo_dali.detect.stopping import Stop
from yolo_dali.runtime import arguments


def execute(options: argparse.Namespace) -> int:
    for switch in UNSUPPORTED_SWITCHES:
        if getattr(options, switch[2:]):
            raise ValueError(f"{switch} is not supported; `yolo-dali run detect.py {switch}` has it")
    arguments.fraction("--conf-thres", options.conf_thres or 0)
    arguments.fraction("--iou-thres", options.iou_thres or 0)
    arguments.whole("--max-det", options.max_det or 0, 0)
    arguments.whole("--line-thickness", options.line_thickness, 0)
    arguments.whole("--vid-stride", options.vid_stride)
    if arguments.seconds("--segment", options.segment) < 1:
        raise ValueError(f"--segment must be at least 1 second, got {options.segment:g}")
    arguments.span(options.start, options.end)
    if options.interval is not None and arguments.seconds("--interval", options.interval) and options.vid_stride > 1:
        raise ValueError("give --interval or --vid-stride, not both")
    options.imgsz = options.imgsz and list(arguments.size_flag("--imgsz", options.imgsz))

    stop = Stop()
    with stop.listening(), contextlib.suppress(KeyboardInterrupt):
        status = detect(options, stop)
    return 128 + stop.signal if stop.signal else status
