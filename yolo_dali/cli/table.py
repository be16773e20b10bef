"""Plain-text tables."""

from collections.abc import Sequence

from yolo_dali.runtime.logs import printable


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
