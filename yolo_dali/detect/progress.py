"""The progress bar, and the summary at the end."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

import psutil
from tqdm import tqdm

from yolo_dali.detect.feed import Named
from yolo_dali.detect.output import Output, Prepared
from yolo_dali.detect.ranks import Rank
from yolo_dali.printable import printable


class Progress:
    def __init__(self, rank: Rank, output: Output, total: int | None) -> None:
        self._output = output
        self._prefix = f"Rank {rank.index}: " if rank.count > 1 else ""
        self._first_frame_at = time.time()
        self._bar = tqdm(total=total, unit=" frames", leave=False, disable=rank.index > 0)

    def timed(self, batches: Iterable[Named]) -> Iterator[Named]:
        for index, named in enumerate(batches):
            if not index:
                self._first_frame_at = time.time()
            yield named

    def count(self, frames: list[Prepared]) -> None:
        self._bar.set_postfix_str(printable(frames[-1].shot.path.name), refresh=False)
        self._bar.update(len(frames))

    def close(self) -> None:
        self._bar.close()
        seconds, start_up = time.time() - self._first_frame_at, self._first_frame_at - psutil.Process().create_time()
        print(
            f"{self._prefix}{self._output.frames} frames and {self._output.boxes} boxes in {seconds:.2f} s, at "
            f"{self._output.frames / seconds:.1f} frames/s, after a start-up of {start_up:.1f} s. "
            f"Results are in {printable(str(self._output.folder))}"
        )
