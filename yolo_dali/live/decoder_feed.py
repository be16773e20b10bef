"""Plays a camera's packets through one of our decoders."""

import contextlib
import itertools
from collections.abc import Iterator

import av

from yolo_dali.decoders.events import Decoder, Session
from yolo_dali.decoders.fallback import start
from yolo_dali.live.catch_up import in_runs
from yolo_dali.live.feed import Feed
from yolo_dali.render.pictures import Pictures
from yolo_dali.render.placement import Placement
from yolo_dali.video.packet import IN_ANY_PLACE, Packet

USUAL_CAMERA_RATE = 30


def play_with(
    route: Decoder, feed: Feed, placement: Placement, stream: av.VideoStream, coded: Iterator[av.Packet]
) -> None:
    """Plays packets that start at a key frame. Raises `NotExact` where the decoder has to stop."""
    slot = feed.slot
    decoder, first_packet, rest, reason = start(route, placement, stream, coded, True, not slot.is_finite)
    packets = itertools.chain([first_packet], rest)
    slot.decoder = Decoder(decoder.name, reason, slot.decoded if reason and slot.is_finite else 0)
    is_live = not (feed.slot.is_finite or feed.paced)  # The others have no backlog.
    runs = (
        in_runs(packets, _tick_seconds(stream), feed.connected_at, feed.slot.catch_up_turn)
        if is_live
        else ([packet] for packet in packets)
    )
    with contextlib.closing(runs):
        first = next(runs, None)
        while first:  # New parameters may need another decoder.
            entry, own_runs, first = first[0], itertools.chain([first], runs), None
            with decoder.session(entry) as session:
                for run in own_runs:
                    if run[0].format is not entry.format:
                        first = run
                        break
                    _play_run(feed, session, run)
                if first or feed.slot.is_finite:
                    _deliver(feed, session.feed([], is_last=True))


def _tick_seconds(stream: av.VideoStream) -> float:
    """Returns the stream's tick. MJPEG over HTTP has none, and by FFmpeg's guess a backlog would look on time."""
    return 1 / USUAL_CAMERA_RATE if stream.container.format.name == "mpjpeg" else float(stream.time_base or 0)


def _play_run(feed: Feed, session: Session, run: list[Packet]) -> None:
    """Decodes a run of packets, and copies out only the frames that a newer one would not replace at once."""
    shown = [packet for packet in run if not packet.is_discarded]
    # Where the decoder holds frames back, the newest to come out is not among the last to go in.
    replaced = 0 if feed.slot.is_buffered or session.owed else max(len(shown) - feed.vid_stride, 0)
    if feed.slot.decoder.is_fallback and not session.owed and not feed.slot.will_be_seen():
        replaced = len(shown)  # Converting takes a core about as long as decoding.
    for packet in shown[replaced:]:
        packet.place = IN_ANY_PLACE
    ready = session.feed(run)
    for _ in range(replaced):
        feed.put(None, feed.heard_at, feed.next_is_due(feed.heard_at, has_picture=False))
    _deliver(feed, ready)


def _deliver(feed: Feed, ready: Pictures | None) -> None:
    for picture in map(ready.only, range(len(ready))) if ready else ():
        if not feed.next_was_played():
            feed.put(picture, feed.heard_at, feed.next_is_due(feed.heard_at))
