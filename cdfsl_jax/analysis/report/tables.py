"""A report as tables of text and notes, which every format shows."""

from collections.abc import Iterator
from typing import NamedTuple

from cdfsl_jax.analysis.report.cells import Cell, Estimate, Report, Row
from cdfsl_jax.errors import abridge

DIFFERS, INCOMPLETE, ABSENT = "†", "*", "-"


class Line(NamedTuple):
    label: str
    cells: list[str]
    is_reported: bool = False


class Table(NamedTuple):
    title: str
    header: Line
    lines: list[Line]
    notes: list[str]


def tables_of(report: Report) -> list[Table]:
    lines = [line for row in report.rows for line in _accuracy_lines(row)]
    tables = [Table("Accuracy in %, with 95% intervals", Line("Method", report.columns), lines, list(_notes(report)))]
    if paired := [row for row in report.rows if any(cell.gain or cell.refusal for cell in row.cells)]:
        lines = [Line(f"{row.name} minus {row.baseline}", list(map(_gain, row.cells))) for row in paired]
        notes = [
            f"{row.name} is not paired with {row.baseline}: the runs {reason}."
            for row in paired
            for reason in dict.fromkeys(cell.refusal for cell in row.cells if cell.refusal)
        ]
        title = "Paired differences in points, with Student's 95% intervals over the episodes that both have finished"
        tables.append(Table(title, Line("Pair", report.columns), lines, notes))
    return tables


def label_of(row: Row) -> str:
    return f"{row.name} (transductive)" if row.is_transductive else row.name


def marks_of(cell: Cell) -> str:
    return INCOMPLETE * cell.is_incomplete + DIFFERS * bool(cell.differences)


def printable(text: str) -> str:
    """Names come from users. Line breaks, a terminal's escape codes and undecodable bytes are spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _accuracy_lines(row: Row) -> Iterator[Line]:
    yield Line(label_of(row), [_text(c.accuracy) + (marks_of(c) if c.accuracy else "") for c in row.cells])
    if sources := dict.fromkeys(cell.source for cell in row.cells if cell.reported):
        yield Line(f"reported in {' and '.join(sources)}", [_text(cell.reported) for cell in row.cells], True)


def _gain(cell: Cell) -> str:
    if cell.gain:
        return _text(cell.gain, "+") + INCOMPLETE * cell.is_incomplete
    return "not paired" if cell.refusal else ABSENT


def _text(estimate: Estimate | None, sign: str = "") -> str:
    if not estimate:
        return ABSENT
    return f"{estimate.mean:{sign}.2f}" + ("" if estimate.ci95 is None else f" ± {estimate.ci95:.2f}")


def _notes(report: Report) -> Iterator[str]:
    rows_by_keys: dict[str, list[str]] = {}
    for row in report.rows:
        by_data = list(zip(report.data_sets, row.cells, strict=False))
        lacking = [
            f"{data} has {len(cell.run.scores)} of {cell.run.requested} episodes"
            if cell.run
            else f"{data} has not begun"
            for data, cell in by_data
            if cell.is_incomplete
        ]
        if lacking:
            yield f"{INCOMPLETE} {row.name} is incomplete: {', '.join(lacking)}."
        if keys := sorted({difference["key"] for cell in row.cells for difference in cell.differences}):
            rows_by_keys.setdefault(abridge(keys, 12), []).append(row.name)
    for differing, names in rows_by_keys.items():
        which = "every row" if len(names) == len(report.rows) > 1 else "; ".join(names)
        yield f"{DIFFERS} Not the paper's protocol or data, for {which}: {differing}."
    if any(row.is_transductive for row in report.rows):
        yield "A transductive method also learns from the unlabelled queries."
    if any(cell.reported for row in report.rows for cell in row.cells):
        yield "Reported figures are the papers' own, and were not measured here."
