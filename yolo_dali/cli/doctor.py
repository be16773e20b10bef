"""`yolo-dali doctor`: the versions, the GPU, its decoders and what the probes find."""

import argparse
import contextlib
import platform
import tempfile
from collections.abc import Iterator
from importlib import util
from pathlib import Path

import av
import cv2
import nvidia.dali
import torch

from yolo_dali import __version__
from yolo_dali.cli import samples, torch_build
from yolo_dali.cli.comparison import LoaderSettings, compare
from yolo_dali.cli.reports import print_table
from yolo_dali.decoders import probes
from yolo_dali.decoders.fallback import attempt
from yolo_dali.decoders.jpeg_decoder import require_exact_jpeg
from yolo_dali.decoders.nvdec import PROFILES, video_limits
from yolo_dali.device import kernel
from yolo_dali.device.card import Card, card_of
from yolo_dali.render.draw import RESIZE_MISMATCH, require_exact_resize
from yolo_dali.render.pictures import Siting
from yolo_dali.runtime import arguments
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.file import REMEDY
from yolo_dali.video.tags import ColourTags

TRIAL_TAGS = {
    "untagged": ColourTags("h264", "yuv420p", 2, 0, 2, 2),
    "BT.709": ColourTags("h264", "yuv420p", 1, 1, 1, 1),
    "full range": ColourTags("h264", "yuvj420p", 6, 2, 2, 2),
    "10-bit": ColourTags("hevc", "yuv420p10le", 1, 1, 1, 1, Siting(1, 0)),
}
CLIP_HW, CLIP_FRAMES, CLIP_IMG_SIZE = (160, 208), 8, 128  # NVDEC takes this size in every codec.
EXTRAS = {"screen": ("mss", "mss"), "youtube": ("yt_dlp", '"yt-dlp[default,deno]"')}
DIFFERS = "differs from OpenCV"
OTHER_OPENCV = "the x86-64 wheels of opencv-python, from 4.13 for 10 bits, are known to work"

Row = tuple[str, str]


def execute(options: argparse.Namespace) -> int:
    rows = [*versions().items(), *_opencv_rows()]
    for extra, (module, package) in EXTRAS.items():
        rows.append((f"{extra} extra", "installed" if util.find_spec(module) else f"missing: pip install {package}"))
    driver = torch_build.installed_driver(_card_asked_for(options.device))
    rows.append(("Driver", str(driver or "none found")))
    misfit = torch_build.misfit(torch.version.cuda, driver) if driver else ""
    # Asking for a GPU that the driver hides from torch must still get the diagnosis.
    device, usable = arguments.device(options.device if torch.cuda.is_available() or not misfit else None), False
    try:
        if card := card_of(device):
            rows.extend(_card_rows(card))  # If it fails, the rows before the failure stay.
            usable, finding = _try_a_clip(device)
            rows.append(("Trial clip", finding))
        else:
            rows.append(("GPU", f"none: {_why_no_gpu(driver, misfit)}"))
    except (NotExact, RuntimeError) as failure:  # torch raises the second on a GPU that it has no kernels for.
        rows.append(("GPU decoding", "not usable: " + str(failure).partition("\n")[0]))
    if driver and misfit:
        if torch.cuda.is_available():  # Otherwise the GPU's row has said it.
            rows.append(("torch's build", misfit))
        rows.append(("Remedy", torch_build.remedy(driver)))
    print_table(rows)
    if usable:
        print("\nVideo is decoded on the GPU.")
    elif dict(rows).get("Trial clip", "").startswith(DIFFERS):
        print('\nThis GPU does not give OpenCV\'s frames. Pass device="cpu", and please report the rows above.')
    elif "Trial clip" in dict(rows):
        print("\nThe CPU decodes the video: exact, but slower.")
    else:
        print("\nThe CPU decodes everything: exact, but slower.")
    return 0 if usable else 1


def versions() -> dict[str, str]:
    return {
        "yolo_dali": __version__,
        "Python": f"{platform.python_version()} on {platform.machine()}",
        "torch": str(torch.__version__),
        "DALI": f"{nvidia.dali.__version__} for CUDA {int(nvidia.dali.__cuda_version__) // 1000}",
        "OpenCV": cv2.__version__,
        "PyAV": av.__version__,
    }


def _card_asked_for(device: str | None) -> int | None:
    """Returns the GPU's number among the visible ones, which torch counts even if the driver is too old for it."""
    with contextlib.suppress(ValueError):
        return None if arguments.leaves_device_open(device) else arguments.device(device, may_start_cuda=False).index
    return None


def _try_a_clip(device: torch.device) -> tuple[bool, str]:
    """Returns whether a loader gives OpenCV's bytes from NVDEC, and a description of the outcome."""
    if not (codec := next((codec for codec in PROFILES if not probes.missing_encoder(codec)), None)):
        return False, "PyAV has no encoder to make one with"
    with tempfile.TemporaryDirectory() as folder:
        frames, options = samples.scene(CLIP_HW, CLIP_FRAMES), probes.ENCODERS[codec][1]
        clip = samples.write_video(Path(folder, "clip.mkv"), frames, codec, options=dict(options))
        (verdict,) = compare(str(clip), LoaderSettings(CLIP_IMG_SIZE, device=str(device)), Path(folder))
    if verdict.is_proved:
        return True, f"{verdict.frames} frames of {codec} from NVDEC, equal to OpenCV's"
    if verdict.matches:
        return False, f"not decoded on the GPU, because {verdict.reason}"
    counts = f"{verdict.frames} frames for {verdict.opencv_frames}"
    return False, f"{DIFFERS}: {verdict.first_difference or counts}"


def _why_no_gpu(driver: torch_build.Driver | None, misfit: str) -> str:
    if torch.cuda.is_available():
        return "the CPU was asked for"
    if driver:
        return misfit or "the driver shows torch no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    also = "" if torch.version.cuda else ", and a CUDA build of torch in place of this CPU build"
    return f"install NVIDIA's driver (in a container, start it with `--gpus all`){also}"


def _opencv_rows() -> Iterator[Row]:
    try:
        yield "Rotation tags", "applied by OpenCV" if probes.orientation_for(90) else "ignored, as by OpenCV"
    except NotExact as refusal:
        yield "Rotation tags", f"unknown: {refusal}"
    verdicts = {True: f"garbled by OpenCV: {REMEDY}", False: "read by OpenCV", None: "unknown"}
    yield "Interlaced video", verdicts[probes.garbles_interlaced()]
    for codec in PROFILES:
        if reason := probes.missing_encoder(codec):
            yield f"Probe for {codec}", f"{reason}; the CPU decodes it"


def _card_rows(card: Card) -> Iterator[Row]:
    yield "GPU", f"{card.name}, {card.free_bytes() / 2**30:.1f} GiB free"
    yield "NVRTC", "{}.{}".format(*kernel.nvrtc_version())
    refusal = attempt(require_exact_resize, card)
    yield "Resize", f"{refusal}; {OTHER_OPENCV}" if str(refusal) == RESIZE_MISMATCH else str(refusal or "exact")
    refusal = attempt(card.keep, require_exact_jpeg)
    yield "JPEG", f"{refusal}; OpenCV decodes it" if refusal else "exact"
    for name, tags in TRIAL_TAGS.items():
        found = card.keep(probes.conversion_for, tags)
        yield f"Colour, {name}", f"exact, as {found[0]}" if found else f"not reproduced; {OTHER_OPENCV}"
    video_limits(card, "h264")  # Every GPU decodes H.264, so a failure here is the driver's.
    for codec in PROFILES:
        try:
            limits = video_limits(card, codec)
            yield f"NVDEC {codec}", f"{limits.engines} units, {limits.sizes}"
        except NotExact as failure:
            yield f"NVDEC {codec}", f"{failure}; the CPU decodes it"
