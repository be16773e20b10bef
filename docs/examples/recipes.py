"""`yolo_dali.fn.letterbox` in your own DALI pipelines."""

import shutil
from pathlib import Path

import numpy as np
from nvidia.dali import fn, pipeline_def, types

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


@pipeline_def(batch_size=32, num_threads=4)
def served(decoder="mixed"):
    """Encoded images in, model inputs out. config.pbtxt describes it to Triton."""
    encoded = fn.external_source(name="ENCODED")
    images = fn.decoders.image(encoded, device=decoder)
    height_width = fn.peek_image_shape(encoded)[:2]  # Grey files too are decoded to three channels.
    shape = fn.cat(height_width, types.Constant([3], dtype=types.INT64, device="cpu"))
    return yolo_dali.fn.letterbox(images, auto=False, return_geometry=True, shape=shape)


def export_for_triton(repository, decoder="mixed", device_id=0):
    version = Path(repository, "letterbox", "1")
    version.mkdir(parents=True)
    served(decoder, device_id=device_id).serialize(filename=str(version / "model.dali"))
    shutil.copy(Path(__file__).with_name("config.pbtxt"), version.parent)
