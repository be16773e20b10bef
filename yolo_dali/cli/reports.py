"""What the commands report with: plain-text tables, and the XML that CI services read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from yolo_dali.runtime.logs import printable


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


class Case(NamedTuple):
    name: str
    outcome: Literal["passed", "failure", "skipped"]
    message: str
    seconds: float = 0.0


def write_junit(path: Path, title: str, cases: Sequence[Case], properties: Mapping[str, object]) -> None:
    outcomes = [case.outcome for case in cases]
    counts = {"tests": len(cases), "failures": outcomes.count("failure"), "skipped": outcomes.count("skipped")}
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=title, **counts, errors=0, time=round(sum(c.seconds for c in cases), 3))
    listed = _add(suite, "properties")
    for name, value in properties.items():
        _add(listed, "property", name=name, value=value)
    for case in cases:
        element = _add(suite, "testcase", classname=title, name=case.name, time=case.seconds)
        if case.outcome == "passed":
            _add(element, "system-out").text = printable(case.message)
        else:
            _add(element, case.outcome, message=case.message).text = printable(case.message)
    ElementTree.indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    """Escapes the attributes, since XML can hold neither control characters nor a name's undecodable bytes."""
    return ElementTree.SubElement(parent, tag, {name: printable(str(value)) for name, value in attributes.items()})
