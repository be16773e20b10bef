import threading
import time

from yolo_dali import precedence


def test_the_consumer_waits_for_a_claim_but_not_for_a_long_wait_within_it(monkeypatch):
    monkeypatch.setattr(precedence, "MAX_SECONDS", 200)
    monkeypatch.setattr(precedence, "MAX_SHARE_OF_ABSENCE", 1e9)
    order, has_claimed, may_end, shared = [], threading.Event(), threading.Event(), precedence.Precedence()

    def feed():
        with shared.claimed():
            has_claimed.set()
            time.sleep(0.3)
            order.append("fed")
            with shared.claimed(False):
                may_end.wait(20)
            order.append("decoded")

    (feeder := threading.Thread(target=feed)).start()
    has_claimed.wait()
    shared.give_way()
    order.append("consumed")
    may_end.set()
    feeder.join()
    assert order == ["fed", "consumed", "decoded"]
