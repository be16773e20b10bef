import itertools
import time

from harness import reference
from harness.compare import assert_same_bytes

BY_OPENCV = "probesize;5000000"  # A capture option that changes no frame, but has OpenCV open the source.


def numbers(loader, footage, count=None):
    """The numbers of the first camera's next frames. Each must be exact."""
    return [footage.number_of(item[2][0]) for item in itertools.islice(loader, count)]


def watch_until(loader, footages, condition, seconds=40):
    """Consumes batches until the cameras' states meet the condition. Every frame on the way must be exact."""
    deadline = time.monotonic() + seconds
    while True:
        for footage, original in zip(footages, next(loader)[2], strict=True):
            footage.number_of(original)
        if condition(loader.cameras):
            return
        assert time.monotonic() < deadline, loader.cameras


def batch_where(loader, footages, condition, seconds=40):
    """The first batch that meets the condition. `footages` is by name, and every frame on the way must be exact."""
    deadline = time.monotonic() + seconds
    for batch in loader.batches():
        for name, image, original in zip(batch.paths, batch.images, batch.originals, strict=True):
            frame = footages[name].frames[footages[name].number_of(original)]
            assert_same_bytes(image, reference.boxed(frame, loader.img_size, auto=loader.auto))
        if condition(batch):
            return batch
        assert time.monotonic() < deadline, loader.cameras
    raise AssertionError("the iteration ended")
