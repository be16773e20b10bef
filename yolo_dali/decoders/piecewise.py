"""Cuts a video's numbered packets into pieces that decode on their own, and decodes each piece in runs of frames."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, Self

from yolo_dali.decoders import probes
from yolo_dali.decoders.events import Decoded, Decoder, NearEnd, VideoDecoder
from yolo_dali.decoders.fallback import FIRST_CHOICE, choose
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.capture import open_capture, why_opencv_must_read
from yolo_dali.video.file import VideoFile
from yolo_dali.video.numbering import Numbering
from yolo_dali.video.packet import Packet, Role
from yolo_dali.video.sampling import Position

MIN_PIECE_PACKETS = 48  # Shorter pieces do not repay the start of a parser,
MIN_SKIPPED_PACKETS = 8  # unless cutting saves this many packets.
MIN_NEW_FRAMES, MAX_RUN_PACKETS = 4, 256


class Stretch(NamedTuple):
    """A piece, or a part of one that is too large to hold. Its `wanted` frames have the places from `first_place`."""

    packets: list[Packet]
    first_place: int
    wanted: int
    ends_piece: bool

    def trimmed(self) -> Self:
        """Drops the packets after the last wanted frame's. That is safe only for a whole piece."""
        end = len(self.packets)
        while end and not self.packets[end - 1].position:
            end -= 1
        return self._replace(packets=self.packets[:end])


def cut(packets: Iterable[Packet], min_packets: int, max_bytes: int) -> Iterator[Stretch]:
    held: list[Packet] = []
    entry: Packet | None = None  # Starts the next piece, once its leading pictures have passed.
    first_place = nbytes = length = unwanted = 0
    entry_was_shared, video_format = False, None

    def stretch(ends_piece: bool) -> Stretch:
        nonlocal held, first_place, nbytes
        made = Stretch(held, first_place, sum(packet.place >= 0 for packet in held), ends_piece)
        held, first_place, nbytes = [], first_place + made.wanted, 0
        return made

    for packet in packets:
        if entry:
            if packet.role is Role.LEADING:
                # Leading pictures refer to both sides of the cut, so the earlier piece decodes the entry too.
                held += [packet] if entry_was_shared else [Packet(entry.data, entry.role, entry.order), packet]
                entry_was_shared = True
                continue
            yield stretch(ends_piece=True)
            held.append(entry)
            entry, entry_was_shared = None, False
        # New parameters may need a new decoder, which cannot start within a piece.
        video_format = video_format or packet.format
        if packet.signature and (
            length >= min_packets or unwanted >= MIN_SKIPPED_PACKETS or packet.format is not video_format
        ):
            entry, length, video_format = packet, 0, packet.format
        else:
            held.append(packet)
            if (nbytes := nbytes + len(packet.data)) > max_bytes:
                yield stretch(ends_piece=False)
        length += 1
        unwanted = 0 if packet.position else unwanted + 1
    yield stretch(ends_piece=True)
    if entry:
        held.append(entry)
        yield stretch(ends_piece=True)


class DecodableVideo:
    """A file with its decoder. Making one reads the first packet, and raises `NotExact` if no candidate takes it."""

    def __init__(self, video: VideoFile, placement: Placement, route: Decoder = FIRST_CHOICE) -> None:
        if reason := why_opencv_must_read(live=False):
            raise NotExact(reason)
        if not (video.stream and video.tick_seconds):
            raise NotExact("the file cannot be opened")
        self.decoder, first, rest, passed_over = choose(route, placement, video.stream, video.packets())
        self.pixels, self.route = first.format.pixels, Decoder(self.decoder.name, passed_over)
        if video.is_probed and self.pixels.stored_hw != video.stored_hw:
            raise NotExact("the container and the stream disagree on the picture's size")
        turn = self.pixels.orientation
        if turn and turn != probes.orientation_of(open_capture(video.path, threads=1)):
            raise NotExact("the stream has a rotation that its container does not")
        self.numbering = Numbering(video)
        self.packets = self.numbering.numbered(itertools.chain([first], rest))


def decode_piece(
    decoder: VideoDecoder, file: VideoFile, first: Stretch, rest: Iterable[Packet], run_frames: int
) -> Generator[Decoded | NearEnd, None, None]:
    """Decodes a piece in runs. A run's buffer has room for `run_frames`, counting those that the decoder owes."""
    owed: list[Position] = []
    # Buffers of one size are reused without a remainder.
    room = min(run_frames, first.wanted) if first.ends_piece else run_frames
    with decoder.session(first.packets[0], first.first_place) as session:

        def decode(run: list[Packet], is_last: bool) -> Iterator[Decoded]:
            if pictures := session.feed(run, is_last, room):
                owed.sort()
                positions, owed[: len(pictures)] = owed[: len(pictures)], []
                return iter([Decoded(file.index, pictures, positions)])
            return iter(())

        run: list[Packet] = []
        for packet in itertools.chain(first.packets, rest):
            is_full = packet.position and len(owed) >= run_frames and len(owed) >= session.owed + MIN_NEW_FRAMES
            if is_full or len(run) >= MAX_RUN_PACKETS:
                yield from decode(run, is_last=False)
                run = []
            run.append(packet)
            if packet.position:
                owed.append(packet.position)
        if file.may_grow:  # The last packet may be half, and the frames that a flush brings out may lack B-frames.
            if run[:-1]:
                yield from decode(run[:-1], is_last=False)
            run = run[-1:]
            yield NearEnd(file.index, file)
        room = 0 if len(owed) < first.wanted and first.ends_piece else room  # A short last run takes no full buffer.
        last = decode(run, is_last=True)
    yield from last  # The decoder is free by now.
