"""Decodes a camera's packets with PyAV, where OpenCV would garble their interlaced frames."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import av

from yolo_dali.decoders import interlaced, probes
from yolo_dali.live.feed import Feed
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.errors import Damaged
from yolo_dali.video.tags import decode_alone

MIN_PACKETS_BETWEEN_LOOKS = 8  # In MJPEG, each is a key frame.


def would_be_garbled(stream: av.VideoStream, key_packet: av.Packet) -> bool:
    with contextlib.suppress(Damaged):
        if probes.may_garble_interlaced() and stream.codec_context:
            return decode_alone(stream, key_packet).interlaced_frame and bool(probes.garbles_interlaced())
    return False


def while_progressive(feed: Feed, stream: av.VideoStream, packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """Breaks the connection off where that ends, so that the next one comes here."""
    looked_at = 0
    for count, packet in enumerate(packets, 1):
        if packet.is_keyframe and count >= looked_at + MIN_PACKETS_BETWEEN_LOOKS:
            looked_at = count
            if would_be_garbled(stream, packet):
                feed.slot.is_interlaced = True
                raise ConnectionError("it has become interlaced")
        yield packet


def play_interlaced(feed: Feed, stream: av.VideoStream, packets: Iterable[av.Packet]) -> None:
    end = av.Packet()  # Brings out the frames that the decoder holds.
    end.stream, shown_hw = stream, None
    for frame in interlaced.decoded(itertools.chain(packets, [end])):
        feed.group.check()
        orientation = probes.orientation_for(-frame.rotation % 360)
        shown_hw = shown_hw or (frame.height, frame.width)[:: -1 if orientation & orientation.TRANSPOSE else 1]
        if not feed.next_was_played():
            is_due, picture = feed.next_is_due(), None
            if is_due and feed.slot.will_be_seen():
                picture = Pictures.from_bgr(interlaced.as_later_opencv_shows(frame, shown_hw, orientation))
            feed.put(picture, feed.heard_at, is_due)
