"""`yolo_dali.fn.letterbox` in your own DALI pipelines."""

from pathlib import Path

import numpy as np
from nvidia.dali import fn, pipeline_def

import yolo_dali


@pipeline_def
def videos(folder):
    """Sequences from videos of mixed aspect ratios. DALI decodes H.264 only on a GPU."""
    files = sorted(map(str, Path(folder).glob("*.mp4")))
    frames = fn.experimental.readers.video(device="gpu", filenames=files, sequence_length=4, initial_fill=1)
    return frames, yolo_dali.fn.letterbox(frames)


@pipeline_def
def photos(folder, decoder="mixed"):
    """Unlabelled image files. `auto=False` gives all one shape, so that they stack."""
    encoded, _ = fn.readers.file(files=sorted(map(str, Path(folder).glob("*.jpg"))))
    images = fn.decoders.image(encoded, device=decoder)
    return images, *yolo_dali.fn.letterbox(images, auto=False, return_geometry=True)


@pipeline_def(prefetch_queue_depth=1)
def on_request(decoder="mixed"):
    """Paths that are known only at run time: `pipeline.run(paths=as_bytes(paths))`."""
    images = fn.decoders.image(fn.io.file.read(fn.external_source(name="paths")), device=decoder)
    return images, yolo_dali.fn.letterbox(images)


def as_bytes(paths):
    return [np.frombuffer(bytes(Path(path)), np.uint8) for path in paths]
