"""The jobs that read still images: on the GPU where that is exact, and otherwise with OpenCV."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence

from yolo_dali.decoders.card_images import ArrayImages, JpegImages, is_array
from yolo_dali.decoders.events import Decoded, Decoder, Event, Outcome, Problem, Remark, Rendered, Routed
from yolo_dali.decoders.fallback import FIRST_CHOICE, Situation, attempt, successor
from yolo_dali.decoders.opencv_image import CUT_OFF, FLATTENED, CutOff, Flattened, OpenCvImages
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.ordered import Events, Job
from yolo_dali.render.pictures import Pictures, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.render.renderer import HOST_RUN_BYTES
from yolo_dali.render.upload import gather
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.sources.memory import Source
from yolo_dali.video.sampling import START

MAX_TURN_BYTES = 48 * 2**20
CARD_THREADS = 4
MAX_OPENCV_THREADS = 32
MAX_IMAGES_PER_JOB, OPENCV_IMAGES_PER_JOB = 256, 6
RARE_SHARE = 0.02  # OpenCV gets all cores for a larger share of the files.
# A batch costs some 4 ms that no other can overlap, so it must be large, and few images are not worth splitting.
MAX_JOB_BYTES, UNSPLIT_IMAGES = 960 * 2**20, 32
MAX_ARRAY_SAMPLES = 48 * 2**20  # The BGR of two runs is on the host at once.
BYTES_PER_SAMPLE = 3  # A sample takes one byte, and its coefficient two.
# Small pictures share a turn at DALI. A large one is uploaded at once, so that the next one reuses its memory.
UPLOADED_RUN_BYTES = 4 * 2**20

Image = tuple[int, Source]  # The number is its index among the files.


class ImageReader:
    """Reads images for any thread. `opencv_share` and `batch_files` tell what the latest images were like."""

    def __init__(self, placement: Placement, finisher: Finisher, batch_samples: int, opencv: OpenCvImages) -> None:
        self._placement, self._finisher, self._opencv = placement, finisher, opencv
        self._jpegs, self._arrays = JpegImages(placement, batch_samples), ArrayImages(placement, batch_samples)
        self._latest: JpegImages | ArrayImages = self._jpegs
        self._turn_bytes, self.opencv_share = min(batch_samples, MAX_TURN_BYTES), 0.0

    @property
    def batch_files(self) -> float:
        return self._latest.batch_files

    def peek(self, source: Source) -> tuple[int, int] | None:
        """Takes a first impression. Returns the size, if the card is likely to decode the image."""
        size_hw = attempt(self._decoder_for(source).peek, source)
        self.opencv_share = float(isinstance(size_hw, NotExact))
        return None if isinstance(size_hw, NotExact) else size_hw

    def read(self, file: int, sources: Sequence[Source]) -> Events:
        """Yields the events of consecutive images, of which the first has the index `file`."""
        done = 0
        while done < len(sources):
            done += yield from self._batch(file + done, sources[done:])

    def _batch(self, file: int, sources: Sequence[Source]) -> Generator[Event, None, int]:
        """Reads as many as make a batch, and returns their number."""
        (decoder, outcomes), done = self._on_card(file, sources), 0
        for _, stretch in itertools.groupby(outcomes, lambda outcome: isinstance(outcome, NotExact)):
            alike = list(stretch)
            if runs := [run for run in alike if isinstance(run, Rendered)]:
                yield from (Routed(file + done, decoder), *runs)
                done += sum(len(run.files) for run in runs)
            else:
                refusals = [refusal for refusal in alike if isinstance(refusal, NotExact)]
                yield from self._with_opencv(file + done, sources[done : done + len(refusals)], refusals)
                done += len(refusals)
        return done

    def _decoder_for(self, source: Source) -> JpegImages | ArrayImages:
        self._latest = decoder = self._arrays if is_array(source) else self._jpegs
        return decoder

    def _on_card(self, file: int, sources: Sequence[Source]) -> tuple[Decoder, Sequence[Rendered | NotExact]]:
        """Deals with as many of them as make a batch."""
        decoder, alike = self._decoder_for(sources[0]), list(next(itertools.groupby(sources, is_array))[1])
        if isinstance(outcomes := attempt(decoder.decode, alike), NotExact):
            outcomes = [outcomes] * len(alike)
        refused = sum(isinstance(outcome, NotExact) for outcome in outcomes)
        count = refused + sum(len(outcome) for outcome in outcomes if isinstance(outcome, Pictures))
        self.opencv_share = (self.opencv_share + refused / count) / 2
        finished = attempt(self._finished, file, outcomes)
        return Decoder(decoder.name), [finished] * count if isinstance(finished, NotExact) else finished

    def _finished(self, file: int, outcomes: Sequence[Outcome]) -> list[Rendered | NotExact]:
        """Letterboxes the outcomes. Out of order, photos of one format join one run, but never across a refusal."""
        turns: list[NotExact | None] = []
        groups: list[tuple[list[Pictures], list[int]]] = []
        open_groups: dict[PixelFormat, tuple[list[Pictures], list[int]]] = {}
        in_order = self._finisher.outputs.in_order
        for outcome in outcomes:
            if isinstance(outcome, NotExact):
                turns.append(outcome)
                open_groups.clear()
                file += 1
                continue
            if in_order or (group := open_groups.get(outcome.format)) is None:
                group = open_groups[outcome.format] = ([], [])
                groups.append(group)
                turns.append(None)
            group[0].append(outcome)
            group[1].extend(range(file, file := file + len(outcome)))
        pictures = gather(self._placement.decoding_card(), [members for members, _ in groups]) if groups else []
        runs = [_still(own, files) for own, (_, files) in zip(pictures, groups, strict=True)]
        rendered = iter(self._finisher.finish(runs))
        return [refusal or next(rendered) for refusal in turns]

    def _with_opencv(self, file: int, sources: Sequence[Source], refusals: Sequence[NotExact]) -> Iterator[Event]:
        done, room_bytes = 0, self._turn_bytes
        while done < len(sources):
            read = functools.partial(self._one_turn, file + done, sources[done:], refusals[done:])
            if isinstance(outcome := attempt(read, room_bytes), NotExact):
                # The GPU has failed after an upload. The host no longer has those pictures, and reads them again.
                room_bytes, outcome = 0, read(0)
            count, events = outcome
            done += count
            yield from events

    def _one_turn(
        self, file: int, sources: Sequence[Source], refusals: Sequence[NotExact], room_bytes: int
    ) -> tuple[int, list[Event]]:
        """Reads the images of one turn at DALI. Returns their number and their events.

        While the GPU has room, each batch is uploaded at once, so that the next one reuses its memory on the host.
        """
        events: list[Event] = []
        done = 0
        while not done or (room_bytes > 0 and done < len(sources)):
            try:
                count, fresh = self._opencv_batch(file + done, sources[done:], refusals[done:])
            except Exception:
                if not done:
                    raise
                break  # The error comes again in the next turn, after these images.
            if room_bytes > 0:
                fresh = _with_runs_replaced(fresh, self._finisher.uploaded)
            for pictures in [event.pictures for event in fresh if isinstance(event, Decoded)]:
                room_bytes = 0 if pictures.on_host else room_bytes - pictures.nbytes
            events += fresh
            done += count
        return done, _with_runs_replaced(events, self._finisher.finish)

    def _opencv_batch(
        self, file: int, sources: Sequence[Source], refusals: Sequence[NotExact]
    ) -> tuple[int, list[Event]]:
        outcomes = self._opencv.decode(sources)
        each = map(_opencv_events, itertools.count(file), outcomes, refusals)
        return len(outcomes), list(itertools.chain.from_iterable(each))


def _with_runs_replaced(events: list[Event], change: Callable[[list[Decoded]], Sequence[Event]]) -> list[Event]:
    changed = iter(change([event for event in events if isinstance(event, Decoded)]))
    return [next(changed) if isinstance(event, Decoded) else event for event in events]


def _opencv_events(file: int, outcome: Outcome, card_refusal: NotExact) -> list[Event]:
    if isinstance(outcome, NotExact):
        return [Problem(file, str(outcome), unreadable=True)]
    problems = [Problem(file, CUT_OFF)] * isinstance(outcome, CutOff)
    remarks = [Remark(file, FLATTENED)] * isinstance(outcome, Flattened)
    route = successor(FIRST_CHOICE, card_refusal, Situation.STILL_IMAGE)
    return [Routed(file, route), *problems, *remarks, _still(outcome, [file])]


def _still(pictures: Pictures, files: Sequence[int]) -> Decoded:
    return Decoded(files[0], pictures, (START,) * len(files), files)


class ImageJobs:
    """Files tend to be like their neighbours, so each job is sized by what the latest ones have met."""

    def __init__(self, placement: Placement, finisher: Finisher, budget_bytes: int) -> None:
        self._outputs, self._budget_bytes = finisher.outputs, budget_bytes
        self._job_bytes = min(budget_bytes // (3 * CARD_THREADS), MAX_JOB_BYTES)
        self._batch_bytes = max(self._job_bytes // BYTES_PER_SAMPLE, 1)
        if finisher.outputs.arrays:
            self._batch_bytes = min(self._batch_bytes, MAX_ARRAY_SAMPLES)
        host_bytes = min(budget_bytes // 96, UPLOADED_RUN_BYTES if finisher.uploads else HOST_RUN_BYTES)
        spare = None if finisher.outputs.arrays or finisher.uploads else SpareFrames()
        self._reader = ImageReader(placement, finisher, self._batch_bytes, OpenCvImages(host_bytes, spare))

    def jobs(self, images: Sequence[Image]) -> Iterator[Job]:
        """Shares consecutive image files out among jobs."""
        cores, start, cropping = min(usable_cores(), MAX_OPENCV_THREADS), 0, self._outputs.cropping
        if len(images) > 1 and (size_hw := self._reader.peek(images[0][1])) and cropping:
            cropping.of(size_hw)  # Shows how many crops to expect.
        while start < len(images):
            letterbox_bytes = 3 * math.prod(self._outputs.fit.target_hw) * (cropping.most if cropping else 1)
            most = min(self._reader.batch_files, self._batch_bytes / letterbox_bytes, MAX_IMAGES_PER_JOB)
            if (share := self._reader.opencv_share) > RARE_SHARE:
                # With more threads than cores, one that holds the interpreter lock is often put aside, and all wait.
                threads, nbytes = max(cores, 2), min(self._job_bytes, int(self._budget_bytes / 96 / share))
                even_share = (len(images) - start) / threads / 2  # The last jobs are short, so all end together.
                most = min(most, OPENCV_IMAGES_PER_JOB / share, even_share)
            else:
                threads, nbytes = CARD_THREADS, self._job_bytes
                most = min(most, max(math.ceil(len(images) / threads), UNSPLIT_IMAGES))
            own = images[start : start + max(int(most), 1)]
            work = functools.partial(self._reader.read, own[0][0], [source for _, source in own])
            yield Job(own[0][0], work, nbytes, 2 * nbytes, threads)
            start += len(own)
