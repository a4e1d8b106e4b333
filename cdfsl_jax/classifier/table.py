"""Writes predictions as a CSV file."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cdfsl_jax.spreadsheets import FORMULA_STARTS, as_text

_COLUMNS = ("path", "label")


def write_predictions(path: Path, classes: Sequence[Any], rows: Iterable[tuple[Any, np.ndarray]]) -> int:
    """Returns the number of rows. They collect in `FILE.partial`, which takes the file's place once it is complete."""
    names, draft, count = [str(label) for label in classes], path.with_name(f"{path.name}.partial"), 0
    # A file name need not be valid text.
    with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*_COLUMNS, *(as_text(f"{name} (class)" if name in _COLUMNS else name) for name in names)])
        for image, probabilities in rows:
            image = f"./{image}" if str(image).startswith(FORMULA_STARTS) else str(image)
            writer.writerow(
                [image, as_text(names[probabilities.argmax()]), *probabilities.astype(float).round(6).tolist()]
            )
            count += 1
    draft.replace(path)
    return count
