"""Reading a file's packets ahead."""

import itertools
import threading
import time
from types import SimpleNamespace

import av
import pytest

from yolo_dali.render.pictures import Damaged
from yolo_dali.threads import Crew
from yolo_dali.video.bursts import read_packets
from yolo_dali.video.file import VideoFile
from yolo_dali.video.sampling import Sampling


@pytest.fixture
def reader(long_clip, monkeypatch):
    """Opens a video whose container gives these packets. Returns it and what reads them."""
    video, crew = VideoFile(0, str(long_clip), Sampling(), for_card=True), Crew()
    with video.container:

        def reader(packets, max_burst_bytes=2**20):
            monkeypatch.setattr("yolo_dali.video.bursts.video_packets", lambda container: packets)
            return video, read_packets(video, crew, max_burst_bytes)

        yield reader
        crew.close()


def packet(number):
    return SimpleNamespace(number=number, size=100)


@pytest.mark.parametrize("count", [0, 1, 16, 240, 241, 1000])
def test_all_before_the_damage_comes_in_order(reader, count):
    def damaged():
        yield from map(packet, range(count))
        raise av.InvalidDataError(1, "Invalid data")

    _, packets = reader(damaged())
    assert [each.number for each in itertools.islice(packets, count)] == list(range(count))
    with pytest.raises(Damaged):
        next(packets)


@pytest.mark.parametrize(("max_burst_bytes", "most_ahead"), [(1, 1), (20_000, 2 * 201), (2**30, 2 * 256)])
def test_reading_stays_within_two_bursts(reader, max_burst_bytes, most_ahead):
    numbers = itertools.count()
    _, packets = reader(map(packet, numbers), max_burst_bytes)
    assert len(list(itertools.islice(packets, 1000))) == 1000
    time.sleep(0.1)
    assert next(numbers) <= 1000 + most_ahead


def test_closing_waits_for_a_read_that_is_under_way(reader):
    began, numbers_read = threading.Event(), []

    def slow():
        for number in range(300):
            if number == 250:
                began.set()
                time.sleep(0.3)
            numbers_read.append(number)
            yield packet(number)

    video, packets = reader(slow())
    assert len(list(itertools.islice(packets, 120))) == 120
    assert began.wait(30)
    video.close()
    assert len(numbers_read) == 300


def test_a_closed_file_is_not_read(reader):
    video, packets = reader(map(packet, range(300)))
    next(packets)
    video.close()
    assert len(list(packets)) == 15
