"""A report for the terminal, and as Markdown, LaTeX and CSV."""

import csv
import io
import re

from cdfsl_jax.analysis.report.cells import Report
from cdfsl_jax.analysis.report.tables import Line, Table, printable, tables_of
from cdfsl_jax.spreadsheets import as_text

_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a row, LaTeX would read these as its options.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}
_CSV_COLUMNS = (
    "method,data,accuracy,ci95,episodes,complete,transductive,differs_in,"
    "reported,reported_ci95,reported_in,baseline,difference,difference_ci95,paired_episodes,workdir"
)


def as_terminal(report: Report) -> str:
    def table_text(table: Table) -> str:
        rows = [_texts(line, indent="  ") for line in (table.header, *table.lines)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([table.title, "", *lines, *[""] * bool(table.notes), *map(printable, table.notes)])

    return "\n\n".join(map(table_text, tables_of(report))) + "\n"


def as_markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!:]", r"\\\g<0>", text)

    def row(line: Line) -> str:
        return "| " + " | ".join(f"*{escaped(t)}*" if line.is_reported else escaped(t) for t in _texts(line)) + " |"

    blocks = []
    for table in tables_of(report):
        rows = [row(table.header), "|---" + "|---:" * len(table.header.cells) + "|", *map(row, table.lines)]
        blocks += [f"**{table.title}**", "\n".join(rows), *(escaped(printable(note)) for note in table.notes)]
    return "\n\n".join(blocks) + "\n"


def as_latex(report: Report) -> str:
    def escaped(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    def row(line: Line) -> str:
        texts = [rf"\textit{{{escaped(text)}}}" if line.is_reported else escaped(text) for text in _texts(line)]
        return r"\quad " * line.is_reported + " & ".join(texts) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables_of(report):
        caption = escaped(printable(" ".join([f"{table.title}.", *table.notes])))
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{l{'c' * len(table.header.cells)}}}", r"\toprule", row(table.header)]
        lines += [r"\midrule", *map(row, table.lines), r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def as_csv(report: Report) -> str:
    """One line for each method and data set, with plain numbers."""
    text, nothing = io.StringIO(), (None, None)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS.split(","))
    for row in report.rows:
        for data, cell in zip(report.columns, row.cells, strict=True):
            keys = "; ".join(sorted({difference["key"] for difference in cell.differences}))
            values = [row.name, data, *(cell.accuracy or nothing), cell.run and len(cell.run.scores)]
            values += [bool(cell.accuracy) and not cell.is_incomplete, row.is_transductive, keys]
            values += [*(cell.reported or nothing), cell.reported and cell.source]
            values += [cell.gain and row.baseline, *(cell.gain or nothing), cell.paired_episodes]
            writer.writerow(map(_csv_value, [*values, cell.run and str(cell.run.directory)]))
    return text.getvalue()


def _csv_value(value: object) -> object:
    if isinstance(value, str):
        return as_text(printable(value))
    return round(value, 4) if isinstance(value, float) else value


def _texts(line: Line, indent: str = "") -> list[str]:
    return [printable(text) for text in (indent * line.is_reported + line.label, *line.cells)]
