from types import SimpleNamespace

import av
import pytest

from tests.live import servers
from yolo_dali.decoders.fallback import FIRST_CHOICE
from yolo_dali.live.camera import play_with
from yolo_dali.live.feed import Feed
from yolo_dali.live.mailbox import Mailbox, Slot
from yolo_dali.loaders.frame import Frame
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.forks import Origin
from yolo_dali.runtime.threads import ThreadGroup


@pytest.mark.parametrize(
    ("buffered", "stride", "expected"),
    [(False, 1, [0, 1, 13, 23]), (False, 5, [0, 10, 20]), (True, 1, list(range(24)))],
)
def test_a_backlog_gives_just_the_frames_that_can_be_seen(card, tmp_path, monkeypatch, buffered, stride, expected):
    monkeypatch.setattr("yolo_dali.live.catch_up.time", SimpleNamespace(monotonic=lambda: 0))
    footage, group, given = servers.Footage(tmp_path / "v.mp4", count=24), ThreadGroup(), []
    slot = Slot(Mailbox(group, buffered))
    put = slot.put
    slot.put = lambda picture, at, is_due: (given.append(is_due and picture), put(picture, at, is_due))
    with av.open(footage.path) as container:
        feed = Feed(group, slot, stride, 10, connected_at=-1e6)
        play_with(
            FIRST_CHOICE,
            feed,
            Placement(card.device, card, "", Origin()),
            container.streams.video[0],
            container.demux(video=0),
        )
    assert [footage.number_of(Frame(picture, card).copy()) for picture in given if picture] == expected
    assert (slot.decoded, slot.dropped + len(slot.unread)) == (24, len(range(0, 24, stride)))
