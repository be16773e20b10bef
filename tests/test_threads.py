import threading

import pytest

from yolo_dali.runtime.threads import ThreadGroup


def test_the_next_item_is_fetched_while_the_caller_holds_one():
    was_fetched = threading.Event()

    def items():
        yield 1
        was_fetched.set()
        yield 2
        raise KeyError

    ahead = ThreadGroup().one_ahead(items())
    assert next(ahead) == 1
    assert was_fetched.wait(10)
    assert next(ahead) == 2
    with pytest.raises(KeyError):
        next(ahead)


def test_closing_waits_for_the_fetch():
    may_go_on, fetched = threading.Event(), []

    def items():
        yield 1
        fetched.append(may_go_on.wait(10))

    ahead = ThreadGroup().one_ahead(items())
    next(ahead)
    threading.Timer(0.2, may_go_on.set).start()
    ahead.close()
    assert fetched == [True]


def test_a_group_within_another_stops_alone_or_with_it():
    outer = ThreadGroup()
    first, second = ThreadGroup(within=outer), ThreadGroup(within=outer)
    sleepers = [group.spawn(group.sleep, None) for group in (first, second)]
    first.stop()
    sleepers[0].result(10)
    assert (outer.stopped, second.stopped, sleepers[1].done()) == (False, False, False)
    outer.close()
    assert sleepers[1].done()
