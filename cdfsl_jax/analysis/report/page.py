"""A report as one HTML page that needs no other file and runs no script."""

import base64
import html
from collections import Counter
from collections.abc import Iterable, Iterator

from cdfsl_jax.analysis.report import figures
from cdfsl_jax.analysis.report.cells import Cell, Report
from cdfsl_jax.analysis.report.runs import CURVES, Run
from cdfsl_jax.analysis.report.tables import Line, Table, label_of, marks_of, printable, tables_of

_MAX_MATRIX_CLASSES = 50
_LISTED_CONFUSIONS = 30
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Few-shot results</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c }
h2 { font-size: 1.15rem; margin-top: 2rem }
img { max-width: 100% }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left }
td { white-space: nowrap }
thead th { border-bottom: 2px solid #444; vertical-align: bottom }
tbody tr { border-top: 1px solid #ddd }
tbody th { font-weight: normal }
tr.reported { border: 0; color: #666; font-style: italic }
tr.reported th { padding-left: 1.6rem }
.note { color: #555; font-size: .9rem; margin: .3rem 0; overflow-wrap: anywhere }
details { border-top: 1px solid #ddd; padding: .4rem 0 }
summary { cursor: pointer }
details table { margin: .6rem 0; font-size: .85rem }
.matrix td { text-align: center; padding: .25rem .45rem }
.matrix thead th { padding: .25rem .1rem; font-weight: normal; text-align: center }
.matrix thead span { writing-mode: vertical-rl; transform: rotate(180deg); max-height: 12rem; text-align: left }
</style>
<h1>Few-shot results</h1>"""


def as_html(report: Report) -> str:
    parts = [_HEAD]
    for table in tables_of(report):
        parts += [_tag("h2", table.title), _table(table), *(_note(note) for note in table.notes)]
    parts += [_tag("h2", "Accuracy and intervals"), _image(figures.draw_accuracies(report), "Accuracy by data set")]
    for name, title in CURVES.items():
        if svg := figures.draw_curves(report, name):
            parts += [_tag("h2", f"{title}: the mean over episodes"), _image(svg, title)]
    parts.append(_tag("h2", "Each run: confusion matrix and protocol"))
    for row in report.rows:
        for data, cell in zip(report.data_sets, row.cells, strict=False):
            if cell.run:
                summary = _tag("summary", f"{label_of(row)} on {data} {marks_of(cell)}")
                parts += ["<details>", summary, *_details(cell, cell.run), "</details>"]
    return "\n".join([*parts, "</html>\n"])


def _details(cell: Cell, run: Run) -> Iterator[str]:
    yield _note(f"{len(run.scores):,} of {run.requested:,} episodes, in {run.directory}")
    yield from map(_note, run.inputs["data"]["warnings"])
    if run.confusion:
        yield from _confusion(run.confusion)
    if cell.differences:
        lines = [Line(one["key"], [str(one["run"]), str(one["paper"])]) for one in cell.differences]
        yield _table(Table("", Line("Differs in", ["This run", f"The {run.inputs['paper']} paper"]), lines, []))


def _confusion(counts: Counter[tuple[str, str]]) -> Iterator[str]:
    totals: Counter[str] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    shares = Counter({pair: 100 * count / totals[pair[0]] for pair, count in counts.items()})
    classes = sorted({name for pair in counts for name in pair})
    if len(classes) > _MAX_MATRIX_CLASSES:
        worst = [(pair, share) for pair, share in shares.most_common() if pair[0] != pair[1]][:_LISTED_CONFUSIONS]
        lines = [Line(true, [predicted, f"{share:.1f}"]) for (true, predicted), share in worst]
        yield _note(f"The most frequent mistakes among {len(classes):,} classes.")
        yield _table(Table("", Line("True class", ["Predicted", "% of its queries"]), lines, []))
        return

    def shaded(share: float) -> str:
        return f'<td style="background:rgba(31,119,180,{share / 130:.2f})">{share:.0f}</td>'

    header = "<th></th>" + "".join(f"<th>{_tag('span', name)}</th>" for name in classes)
    rows = (
        f"<tr>{_tag('th', true)}{''.join(shaded(shares[true, other]) for other in classes)}</tr>" for true in classes
    )
    yield _note("A row is a true class, and gives the percentage of its queries that went to each class.")
    yield _scrolling(header, rows, ' class="matrix"')


def _table(table: Table) -> str:
    def row(line: Line) -> str:
        start = '<tr class="reported">' if line.is_reported else "<tr>"
        return f"{start}{_tag('th', line.label)}{''.join(_tag('td', cell) for cell in line.cells)}</tr>"

    header = "".join(_tag("th", text) for text in (table.header.label, *table.header.cells))
    return _scrolling(header, map(row, table.lines))


def _scrolling(header: str, rows: Iterable[str], attributes: str = "") -> str:
    body = "\n".join(rows)
    return f'<div class="scroll"><table{attributes}><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div>'


def _image(svg: bytes, description: str) -> str:
    return f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'


def _note(text: str) -> str:
    return _tag("p", text, ' class="note"')


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(printable(text))}</{name}>"
