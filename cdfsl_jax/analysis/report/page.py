"""A report as one HTML page, with its plots, that needs no other file and runs no script."""

import base64
import html
import io
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

from cdfsl_jax.analysis.plotting import figure_into
from cdfsl_jax.analysis.report.cells import Cell, Report
from cdfsl_jax.analysis.report.grid import title_of
from cdfsl_jax.analysis.report.runs import CURVES, Run
from cdfsl_jax.analysis.report.tables import Line, Table, label_of, marks_of, printable, tables_of

_MAX_MATRIX_CLASSES = 50
_LISTED_CONFUSIONS = 30
_PANELS_A_ROW = 4
_COLOURS = 10
_DASHES = ("-", "--", ":", "-.")


def as_html(report: Report) -> str:
    parts = [resources.files(__package__).joinpath("head.html").read_text("utf-8")]
    for table in tables_of(report):
        parts += [_tag("h2", table.title), _table(table), *(_note(note) for note in table.notes)]
    parts += [_tag("h2", "Accuracy and intervals"), _image(draw_accuracies(report), "Accuracy by data set")]
    for name, title in CURVES.items():
        if svg := draw_curves(report, name):
            parts += [_tag("h2", f"{title}: the mean over episodes"), _image(svg, title)]
    parts.append(_tag("h2", "Each run: confusion matrix and protocol"))
    for row in report.rows:
        for data, cell in zip(report.data_sets, row.cells, strict=False):
            if cell.run:
                summary = _tag("summary", f"{label_of(row)} on {title_of(data)} {marks_of(cell)}")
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
        start = '<tr class="reported">' if line.is_reported else '<tr class="group">' if line.starts_group else "<tr>"
        cells = (_tag("td", cell, ' class="best"' * (place in line.bold)) for place, cell in enumerate(line.cells, 1))
        return f"{start}{_tag('th', line.label)}{''.join(cells)}</tr>"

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


def draw_accuracies(report: Report) -> bytes:
    """A panel for each data set, with a line for each method."""
    svg, labels = io.BytesIO(), [_short(label_of(row)) for row in report.rows]
    lines = -(-len(report.data_sets) // _PANELS_A_ROW)
    across = min(len(report.data_sets), _PANELS_A_ROW)
    with figure_into(svg, 3.5 + 2 * across, lines * (0.3 * len(labels) + 0.9) + 0.4, "svg") as figure:
        handles: dict[str, Any] = {}
        for column, data in enumerate(report.data_sets):
            axes = figure.add_subplot(lines, across, column + 1, title=_short(title_of(data)), xlabel="Accuracy, %")
            for place, cell in enumerate(row.cells[column] for row in report.rows):
                if cell.accuracy:
                    mean, ci95 = cell.accuracy
                    handles["measured, with its 95% interval"] = axes.errorbar(
                        mean, place, xerr=ci95, fmt="o", color="C0", capsize=3, markersize=4
                    )
                    axes.annotate(marks_of(cell), (mean, place), (3, 3), textcoords="offset points")
                if cell.reported:
                    (handles["reported by the paper"],) = axes.plot(cell.reported.mean, place, "x", color="C3")
            axes.set_ylim(len(labels) - 0.5, -0.7)
            axes.set_yticks(range(len(labels)), labels)
            axes.tick_params(left=False, labelleft=column % across == 0)
            axes.hlines(range(len(labels)), 0, 1, "0.92", transform=axes.get_yaxis_transform(), zorder=0)
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=2, frameon=False)
    return svg.getvalue()


def draw_curves(report: Report, name: str) -> bytes | None:
    """None if no run has that curve."""
    panels: dict[str, list[tuple[int, Any]]] = {}
    for place, row in enumerate(report.rows):
        for data, cell in zip(report.data_sets, row.cells, strict=False):
            if cell.run and name in cell.run.curves:
                panels.setdefault(data, []).append((place, cell.run.curves[name]))
    if not panels:
        return None
    svg, shown = io.BytesIO(), {place for curves in panels.values() for place, _ in curves}
    lines, across = -(-len(panels) // _PANELS_A_ROW), min(len(panels), _PANELS_A_ROW)
    with figure_into(svg, max(2.8 * across, 7), 2.6 * lines + 0.11 * len(shown) + 0.3, "svg") as figure:
        handles: dict[int, Any] = {}
        for column, (data, curves) in enumerate(panels.items()):
            axes = figure.add_subplot(lines, across, column + 1, title=_short(title_of(data)), xlabel="Step")
            axes.set_ylabel(CURVES[name] if column % across == 0 else "")
            axes.locator_params("x", integer=True, nbins=6)
            for place, curve in curves:
                dashes = _DASHES[place // _COLOURS % len(_DASHES)]
                style = {"color": f"C{place % _COLOURS}", "marker": "o" if len(curve) == 1 else "", "linestyle": dashes}
                (handles[place],) = axes.plot(curve, **style)  # type: ignore[arg-type]
        labels = [_short(report.rows[place].name) for place in handles]
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=2, frameon=False)
    return svg.getvalue()


def _short(name: str) -> str:
    return textwrap.fill(printable(name), 50, max_lines=2, placeholder=" ...")
