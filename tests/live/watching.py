import itertools
import time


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
