"""`data.class_names`: the user's own names for the classes, for prompts and results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.scanning import composed
from cdfsl_jax.data.tables import read_exact_table, unique_labels
from cdfsl_jax.errors import abridge, require

_COLUMNS = {"class": ("label", "folder", "id"), "name": ("description", "class name")}


def rename_classes(dataset: Dataset, table: Path) -> Dataset:
    """The order of the classes, and so the episodes, stay the same."""
    names, warnings = new_names(dataset.class_names, table)
    return replace(dataset, class_names=names, warnings=(*dataset.warnings, *warnings))


def new_names(classes: Sequence[str], table: Path) -> tuple[tuple[str, ...], list[str]]:
    """Also returns warnings. Classes that the table does not mention keep their names."""
    rows = read_exact_table(table, _COLUMNS)
    given = unique_labels(table, ((row.line, _key(row.cells["class"]), row.cells["name"]) for row in rows))
    names = tuple(given.get(_key(name), name) for name in classes)
    kept = [name for name in classes if _key(name) not in given]
    require(len(kept) < len(names), f"{table} names none of the classes ({abridge(kept)}). Correct its class column.")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    require(not repeated, f"{table} gives several classes the name {abridge(repeated)}. Give each its own.")
    return names, [f"{table.name} has no name for {abridge(kept)}."] if kept else []


def _key(name: str) -> str:
    """A spreadsheet turns the folder name 007 into 7."""
    return str(int(name)) if name.isdecimal() else composed(name).casefold()
