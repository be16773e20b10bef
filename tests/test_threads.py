from yolo_dali.runtime.threads import ThreadGroup


def test_a_group_within_another_stops_alone_or_with_it():
    outer = ThreadGroup()
    first, second = ThreadGroup(within=outer), ThreadGroup(within=outer)
    sleepers = [group.spawn("test", group.sleep, None) for group in (first, second)]
    first.stop()
    sleepers[0].result(10)
    assert (outer.stopped, second.stopped, sleepers[1].done()) == (False, False, False)
    outer.close()
    assert sleepers[1].done()
