"""A video file as NVDEC takes it: its pieces, and the runs of frames that each decodes to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import cv2

from yolo_dali.decoders import probes
from yolo_dali.decoders.decoder_cache import DecoderCache
from yolo_dali.decoders.events import Decoded
from yolo_dali.device.card import Card
from yolo_dali.render.pictures import Orientation, PixelFormat
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.capture import open_capture
from yolo_dali.video.capture_options import why_opencv_must_read
from yolo_dali.video.demux import demuxed
from yolo_dali.video.file import VideoFile
from yolo_dali.video.numbering import Numbering
from yolo_dali.video.packet import Packet
from yolo_dali.video.pieces import Stretch
from yolo_dali.video.sampling import Position

T = TypeVar("T")

CHUNK_PACKETS, CHUNK_BYTES = 64, 2**20
FRAMES_IN_FLIGHT = 1
MIN_NEW_FRAMES, MAX_RUN_PACKETS = 4, 256
DECODER_OVERHEAD_BYTES, DECODER_SURFACES = 12 * 2**20, 9


class CardVideo:
    """Making one reads the first packet, and raises `NotExact` if the card cannot take the file."""

    def __init__(self, video: VideoFile, card: Card) -> None:
        if reason := why_opencv_must_read(live=False):
            raise NotExact(reason)
        if not (video.stream and video.tick_seconds):
            raise NotExact("the file cannot be opened")
        packets = demuxed(
            card,
            video.stream,
            _in_chunks(video.packets(), lambda coded: coded.size),
            may_change_format=False,
        )
        if (first := next(packets, None)) is None:
            raise NotExact("the file holds no packets")
        self.card, self.pixels = card, first.format.pixels
        if video.is_probed and self.pixels.stored_hw != video.stored_hw:
            raise NotExact("the container and the stream disagree on the picture's size")
        if self.pixels.orientation and self.pixels.orientation != _opencv_orientation(video.path):
            raise NotExact("the stream has a rotation that its container does not")
        self.numbering = Numbering(video)
        self.packets = self.numbering.numbered(
            itertools.chain([first], _in_chunks(packets, lambda packet: len(packet.data)))
        )


def _in_chunks(items: Iterator[T], nbytes_of: Callable[[T], int]) -> Iterator[T]:
    """Reads a little ahead. A step that runs on its own for a while stays in the processor's caches."""
    while True:
        chunk, nbytes = [], 0
        try:
            for item in itertools.islice(items, CHUNK_PACKETS):
                chunk.append(item)
                if (nbytes := nbytes + nbytes_of(item)) > CHUNK_BYTES:
                    break
        except NotExact:
            yield from chunk
            raise
        if not chunk:
            return
        yield from chunk


def decoder_bytes(pixels: PixelFormat) -> int:
    """About what a decoder takes for its reference pictures, and for those on their way out."""
    return DECODER_OVERHEAD_BYTES + DECODER_SURFACES * pixels.nbytes


def decode_piece(
    card: Card, file: int, first: Stretch, rest: Iterable[Packet], run_frames: int
) -> Generator[Decoded, None, None]:
    """Each run's buffer has room for `run_frames`, counting those that the decoder still owes."""
    owed: list[Position] = []
    # Buffers of one size are reused without a remainder.
    room = min(run_frames, first.wanted) if first.ends_piece else run_frames
    with (
        card.working(),
        card.keep(DecoderCache).borrow(first.packets[0], FRAMES_IN_FLIGHT, first.first_place) as decoder,
    ):

        def decode(run: list[Packet], is_last: bool) -> Iterator[Decoded]:
            if pictures := decoder.feed(run, is_last, room):
                owed.sort()
                positions, owed[: len(pictures)] = owed[: len(pictures)], []
                return iter([Decoded(file, pictures, positions)])
            return iter(())

        run: list[Packet] = []
        for packet in itertools.chain(first.packets, rest):
            is_full = packet.position and len(owed) >= run_frames and len(owed) >= decoder.owed + MIN_NEW_FRAMES
            if is_full or len(run) >= MAX_RUN_PACKETS:
                yield from decode(run, is_last=False)
                run = []
            run.append(packet)
            if packet.position:
                owed.append(packet.position)
        room = 0 if len(owed) < first.wanted and first.ends_piece else room  # A short last run takes no full buffer.
        last = decode(run, is_last=True)
    yield from last  # The decoder is free by now.


def _opencv_orientation(path: str) -> Orientation:
    return probes.orientation_for(int(open_capture(path, threads=1).get(cv2.CAP_PROP_ORIENTATION_META)) % 360)
