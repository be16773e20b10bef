import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from yolo_dali.live import catch_up
from yolo_dali.video.packet import Packet, Role


def packets(count, pause_at=None, error=None, wrap=1000):
    for number in range(count):
        if number == pause_at:
            time.sleep(0.6)
        yield Packet(b"", Role.ORDINARY, number, dts=number % wrap)
    if error:
        raise error


@pytest.fixture
def turn():
    turn = catch_up.Turn()
    yield turn
    assert turn.take()


@pytest.fixture
def runs(monkeypatch, turn):
    """Frames are a second apart, and a busy machine's pauses do not count as waiting."""
    monkeypatch.setattr(catch_up, "BLOCKED_SECONDS", 0.5)
    return lambda source, late_seconds: catch_up.in_runs(source, 1.0, time.monotonic() - late_seconds, turn)


def test_a_backlog_comes_in_runs_and_the_rest_one_by_one(runs):
    assert [len(run) for run in runs(packets(20), late_seconds=14.5)] == [12, 3, 1, 1, 1, 1, 1]


def test_jitter_starts_no_run_but_a_run_goes_to_the_end_of_the_backlog(runs, monkeypatch):
    monkeypatch.setattr(catch_up, "JITTER_SECONDS", 3)
    assert [len(run) for run in runs(packets(4), late_seconds=2.5)] == [1, 1, 1, 1]
    assert [len(run) for run in runs(packets(8), late_seconds=5.5)] == [6, 1, 1]


def test_a_camera_whose_data_must_be_waited_for_is_not_behind(runs):
    assert [len(run) for run in runs(packets(5, pause_at=2), late_seconds=100)] == [3, 1, 1]


def test_a_clock_that_starts_over_is_no_backlog(runs):
    assert [len(run) for run in runs(packets(9, wrap=4), late_seconds=0)] == [1] * 9


@pytest.mark.parametrize("holder_has_stalled", [False, True])
def test_a_camera_on_time_waits_for_one_that_catches_up(runs, turn, monkeypatch, holder_has_stalled):
    monkeypatch.setattr(catch_up, "JITTER_SECONDS", 60)
    monkeypatch.setattr(catch_up, "PATIENCE_SECONDS", 10)
    monkeypatch.setattr(catch_up, "STALLED_SECONDS", 0 if holder_has_stalled else 60)
    turn.take()
    with ThreadPoolExecutor() as camera:
        read = camera.submit(list, runs(packets(1), late_seconds=0))
        went_ahead = bool(wait([read], 5 if holder_has_stalled else 0.3).done)
        turn.release()
    assert (went_ahead, len(read.result())) == (holder_has_stalled, 1)


def test_an_outage_loses_no_packet(runs):
    behind = runs(packets(5, error=ConnectionError()), late_seconds=100)
    assert len(next(behind)) == 5
    with pytest.raises(ConnectionError):
        next(behind)
