"""A picture of a few images of each class, as a model will get them."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.views import resize
from cdfsl_jax.errors import InputError

MAX_CLASSES = 400
_EXAMPLES = 6
_SIDE, _GAP, _CAPTION = 96, 4, 26
_PANEL_WIDTH, _PANEL_HEIGHT = _EXAMPLES * (_SIDE + _GAP) + 3 * _GAP, _CAPTION + _SIDE + _GAP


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
        try:
            tile = resize(dataset.load(index), _SIDE)
        except InputError:
            tile = Image.new("RGB", (_SIDE, _SIDE), "red")
        panel.paste(tile, (_GAP + place * (_SIDE + _GAP), _CAPTION))
    return panel
