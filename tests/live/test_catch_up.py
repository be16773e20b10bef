import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from yolo_dali.live import catch_up
from yolo_dali.video.packet import NO_FORMAT, Packet, Role, VideoFormat

STEP = 0.04


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(catch_up, "time", clock := Clock())
    return clock


@pytest.fixture
def camera(clock):
    def camera(count, backlog=1, error=None, wrap=1000, step=STEP):
        """The first `backlog` packets are there at once, and the others have to be waited for."""
        start = clock.now - (backlog - 1) * step
        for number in range(count):
            clock.now = max(clock.now, start + number * step)
            yield Packet(b"", Role.ORDINARY, number, dts=number % wrap)
        if error:
            raise error

    return camera


@pytest.fixture
def turn():
    turn = catch_up.Turn()
    yield turn
    assert not turn.is_busy


@pytest.fixture
def runs(clock, turn):
    return lambda packets, late_frames=0: catch_up.in_runs(packets, STEP, clock.now - late_frames * STEP, turn)


def lengths(runs):
    return [len(run) for run in runs]


def test_a_backlog_comes_in_runs_and_the_rest_one_by_one(runs, camera):
    assert lengths(runs(camera(22, backlog=19), late_frames=18.1)) == [1, 1, 12, 5, 1, 1, 1]


def test_a_backlog_from_before_the_connection_is_found_too(runs, camera):
    assert lengths(runs(camera(22, backlog=19))) == [1, 12, 7, 1, 1]


def test_jitter_starts_no_run(runs, camera, monkeypatch):
    monkeypatch.setattr(catch_up, "JITTER_SECONDS", 4 * STEP)
    assert lengths(runs(camera(6, backlog=5), late_frames=4)) == [1] * 6


def test_a_camera_whose_data_must_be_waited_for_is_not_behind(runs, camera):
    assert lengths(runs(camera(7, backlog=4), late_frames=100)) == [1, 1, 3, 1, 1]


def test_a_camera_that_is_slower_than_its_clock_is_not_held_back(runs, camera):
    assert set(lengths(runs(camera(100, step=1.2 * STEP)))) == {1}


@pytest.mark.parametrize("wrap", [1, 4])
def test_a_clock_that_stands_or_starts_over_is_no_backlog(runs, camera, wrap):
    assert lengths(runs(camera(9, wrap=wrap))) == [1] * 9


def test_a_run_ends_where_the_format_changes(runs, camera):
    packets, other = list(camera(8, backlog=8)), VideoFormat("h264", NO_FORMAT.pixels, b"")
    for packet in packets[5:]:
        packet.format = other
    assert lengths(runs(iter(packets), late_frames=100)) == [1, 1, 3, 3]


@pytest.mark.parametrize("holder_has_stalled", [False, True])
def test_a_camera_on_time_waits_for_one_that_catches_up(runs, camera, turn, monkeypatch, holder_has_stalled):
    monkeypatch.setattr(catch_up, "PATIENCE_SECONDS", 0.01 if holder_has_stalled else threading.TIMEOUT_MAX)
    with ThreadPoolExecutor() as thread, turn.taken():
        read = thread.submit(lengths, runs(camera(4)))
        went_ahead = bool(wait([read], 5 if holder_has_stalled else 0.3).done)
    assert (went_ahead, read.result()) == (holder_has_stalled, [1] * 4)


def test_an_outage_loses_no_packet(runs, camera):
    behind = runs(camera(5, backlog=5, error=ConnectionError()), late_frames=100)
    assert [len(next(behind)) for _ in range(3)] == [1, 1, 3]
    with pytest.raises(ConnectionError):
        next(behind)
