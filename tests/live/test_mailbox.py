import threading
from concurrent.futures import ThreadPoolExecutor, wait

from yolo_dali.live.mailbox import Mailbox, Slot
from yolo_dali.runtime.threads import ThreadGroup


def mailbox_of(cameras, buffered):
    mailbox = Mailbox(ThreadGroup(), buffered)
    mailbox.admit([Slot(mailbox) for _ in range(cameras)])
    return mailbox


def test_cameras_share_no_lock_while_the_consumer_is_away():
    mailbox = mailbox_of(1, buffered=False)
    with ThreadPoolExecutor() as camera, mailbox.group.lock:
        camera.submit(mailbox.slots[0].put, "picture", 0.0).result(timeout=10)
    assert mailbox.collect(0)


def test_a_camera_that_stalls_while_it_is_behind_is_waited_for_once():
    mailbox = mailbox_of(1, buffered=False)
    stalled = mailbox.slots[0]
    stalled.put("picture", 0.0)
    stalled.put(None, 0.0)
    assert stalled.behind
    assert mailbox.collect(0)
    assert not stalled.behind


def test_a_camera_frees_its_own_pictures():
    mailbox, freed_by = mailbox_of(1, buffered=False), []

    class Picture:
        def __del__(self):
            freed_by.append(threading.current_thread().name)

    with ThreadPoolExecutor(1, "camera") as camera:
        for is_collected in (True, True, False, False, True, False):
            camera.submit(lambda: mailbox.slots[0].put(Picture(), 0.0)).result()
            assert not is_collected or mailbox.collect(0)
    assert freed_by == ["camera_0"] * 4


def test_cameras_in_step_lose_no_picture_and_no_wake_up():
    mailbox, count = mailbox_of(4, buffered=True), 3000

    def play(slot):
        slot.frames = count
        for number in range(count):
            slot.put(number, 0.0)
        slot.disconnect(ended=True)

    for slot in mailbox.slots:
        mailbox.group.spawn("test", play, slot)
    mailbox.wait_for_first_try(mailbox.slots)
    seen = [{view.arrival.picture for view in views} for views in iter(lambda: mailbox.collect(3600), [])]
    mailbox.group.close()
    assert seen == [{number} for number in range(count)]


def test_a_patient_consumer_waits_for_cameras_that_are_due():
    mailbox = mailbox_of(4, buffered=False)
    mailbox.patience_frames, (first, late, slow, stalled) = 30 * 100, mailbox.slots
    slow.source_fps = 10
    for slot in mailbox.slots:
        slot.put("picture", 0.0)
    assert [view.fresh for view in mailbox.collect(0)] == [True] * 4
    stalled.fresh = False  # It has missed a batch.
    first.put("picture", 0.0)
    with ThreadPoolExecutor() as consumer:
        views = consumer.submit(mailbox.collect, 0)
        assert not wait([views], 0.2).done
        late.put("picture", 0.0)
        assert [view.fresh for view in views.result(timeout=10)] == [True, True, False, False]

    mailbox.patience_frames = 1
    first.put("picture", 0.0)
    assert [view.fresh for view in mailbox.collect(0)] == [True, False, False, False]
