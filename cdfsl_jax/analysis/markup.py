"""The parts of an HTML page that needs no other file and runs no script. All text is escaped here."""

import base64
import html
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from cdfsl_jax.analysis.report.tables import printable

_MAX_MATRIX_CLASSES = 50
_LISTED_CONFUSIONS = 30


def page(title: str, parts: Iterable[str]) -> str:
    head = resources.files(__package__).joinpath("head.html").read_text("utf-8")
    return "\n".join([head + tag("title", title), tag("h1", title), *parts, "</html>\n"])


def confusion(counts: Counter[tuple[str, str]], images: str = "queries") -> Iterator[str]:
    totals: Counter[str] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    shares = Counter({pair: 100 * count / totals[pair[0]] for pair, count in counts.items()})
    classes = sorted({name for pair in counts for name in pair})
    if len(classes) > _MAX_MATRIX_CLASSES:
        worst = [(*pair, f"{share:.1f}") for pair, share in shares.most_common() if pair[0] != pair[1]]
        yield note(f"The most frequent mistakes among {len(classes):,} classes.")
        yield table(("True class", "Predicted", f"% of its {images}"), worst[:_LISTED_CONFUSIONS])
        return

    def shaded(share: float) -> str:
        return f'<td style="background:rgba(31,119,180,{share / 130:.2f})">{share:.0f}</td>'

    header = "<th></th>" + "".join(f"<th>{tag('span', name)}</th>" for name in classes)
    rows = (f"<tr>{tag('th', true)}{''.join(shaded(shares[true, c]) for c in classes)}</tr>" for true in sorted(totals))
    yield note(f"A row is a true class, and gives the percentage of its {images} that went to each class.")
    yield scrolling(header, rows, ' class="matrix"')


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"<tr>{tag('th', first)}{''.join(tag('td', cell) for cell in rest)}</tr>" for first, *rest in rows)
    return scrolling("".join(tag("th", text) for text in header), lines)


def scrolling(header: str, rows: Iterable[str], attributes: str = "") -> str:
    body = "\n".join(rows)
    return f'<div class="scroll"><table{attributes}><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div>'


def image(content: bytes, description: str, kind: str = "svg+xml") -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{html.escape(printable(description))}" src="{source}">'


def note(text: str) -> str:
    return tag("p", text, ' class="note"')


def tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(printable(text))}</{name}>"
