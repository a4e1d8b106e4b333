"""Draws without a screen: figures that leave Matplotlib's global state alone, and contact sheets of a data set."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from cdfsl_jax.analysis.report.tables import printable
from cdfsl_jax.core.errors import InputError
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.views import resize

# Names come from users, so a `$` in one is text.
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.fonttype": "none", "axes.grid": False}
MAX_CLASSES = 400
_EXAMPLES = 6
_SIDE, _GAP, _CAPTION = 96, 4, 26
_PANEL_WIDTH, _PANEL_HEIGHT = _EXAMPLES * (_SIDE + _GAP) + 3 * _GAP, _CAPTION + _SIDE + _GAP


@contextmanager
def figure_into(target: str | io.BytesIO, width: float, height: float, format: str = "png") -> Iterator[Figure]:
    """Saves the figure when the block ends. Sizes are in inches."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(
            target, format=format, dpi=110, bbox_inches="tight", metadata={"Date": None} if format == "svg" else None
        )


def contact_sheet(datasets: Iterable[Dataset]) -> Image.Image:
    """One panel for each of the first `MAX_CLASSES` classes. An unreadable image shows as a red square."""
    classes = [(dataset, label) for dataset in datasets for label in range(len(dataset.class_names))][:MAX_CLASSES]
    columns = math.ceil(math.sqrt(len(classes) / 8))
    rows = math.ceil(len(classes) / columns)
    sheet = Image.new("RGB", (columns * _PANEL_WIDTH, rows * _PANEL_HEIGHT), "white")
    for place, (dataset, label) in enumerate(classes):
        sheet.paste(_panel(dataset, label), (place // rows * _PANEL_WIDTH, place % rows * _PANEL_HEIGHT))
    return sheet


def _panel(dataset: Dataset, label: int) -> Image.Image:
    panel = Image.new("RGB", (_PANEL_WIDTH, _PANEL_HEIGHT), "white")
    members = dataset.members[label]
    caption = f"{dataset.class_names[label]} ({len(members):,})"
    ImageDraw.Draw(panel).text((_GAP, _GAP + 2), caption, "black", ImageFont.load_default(15))
    for place, index in enumerate(members[np.linspace(0, len(members) - 1, min(_EXAMPLES, len(members)), dtype=int)]):
        panel.paste(thumbnail(dataset.load, index, _SIDE), (_GAP + place * (_SIDE + _GAP), _CAPTION))
    return panel


def thumbnail(load: Callable[[Any], Image.Image], image: Any, side: int, if_unreadable: str = "red") -> Image.Image:
    try:
        return resize(load(image), side)
    except InputError:
        return Image.new("RGB", (side, side), if_unreadable)


def numbered_sheet(tiles: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """Squares of one size in rows, each under its caption."""
    columns, width = min(math.ceil(math.sqrt(1.3 * len(tiles))), len(tiles)), tiles[0].width + 2 * _GAP
    sheet = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * (width + _CAPTION)), "white")
    for place, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        cell = Image.new("RGB", (width, width + _CAPTION), "white")
        ImageDraw.Draw(cell).text((_GAP, 2 * _GAP), printable(caption), "black", ImageFont.load_default(13))
        cell.paste(tile, (_GAP, _CAPTION))
        sheet.paste(cell, (place % columns * cell.width, place // columns * cell.height))
    return sheet
