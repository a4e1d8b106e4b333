"""The user's own tables: `csv`, of paths and labels, and `data.class_names`, which renames classes."""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cdfsl_jax.core.errors import InputError, abridge, require
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.listing import SPLIT_NAMES, Listing, Request
from cdfsl_jax.data.locating import search
from cdfsl_jax.data.matching import PathFinder
from cdfsl_jax.data.scanning import composed
from cdfsl_jax.data.tables import WORKBOOKS, read_exact_table, unique_labels

_COLUMNS = {
    "path": ("file", "filename", "filepath", "image", "image path", "image name", "image file", "image id", "img"),
    "label": ("labels", "class", "class name", "category", "target"),
}
_NAME_COLUMNS = {"class": ("label", "folder", "id"), "name": ("description", "class name")}


def list_csv(request: Request) -> Listing:
    table = request.table or _find_table(request)
    rows = list(_rows(table))
    require(rows, f"{table} has no rows under its header. Add one for each image.")
    blank = [line for line, _, label in rows if request.may_be_partial and not label]
    labels = unique_labels(table, (row for row in rows if row[2] or not blank))
    require(labels, f"{table} has no labels. Fill in its column label.")
    spellings: dict[str, str] = {}
    for label in sorted(set(labels.values())):
        other = spellings.setdefault(loosely(label), label)
        require(other == label, f"{table} has the labels {other!r} and {label!r}. Spell them alike, or rename one.")
    find = PathFinder(request.root, table)
    paths = {image: find(image) for image in labels}
    require(
        all(paths.values()),
        f"{table} names images that are not under {request.root}: {abridge((i for i in paths if not paths[i]), 3)}. "
        "Correct those rows, or move the table. A run can also have the images in data.root and it in data.table.",
    )
    files: dict[str, list[str]] = {}
    for image, label in labels.items():
        files.setdefault(label, []).append(str(paths[image]))
    warnings = [f"These lines of {table} have no label, and are left out: {abridge(blank)}."] if blank else []
    return Listing(files, warnings + ([] if request.table else [f"The labels are those of {table}."]))


def _rows(table: Path) -> Iterator[tuple[int, str, str]]:
    for line, cells, _ in read_exact_table(table, _COLUMNS):
        yield line, cells["path"] and posixpath.normpath(cells["path"].replace("\\", "/")), composed(cells["label"])


def loosely(label: str) -> str:
    """Labels that differ only in case, spacing, character width or a full stop are more likely a slip than two."""
    return " ".join(unicodedata.normalize("NFKC", label.strip("\0")).casefold().replace("_", " ").rstrip(".").split())


def tables_among(files: list[str]) -> list[str]:
    """Workbooks count only where there is no CSV file, and not the lock files that Excel puts beside them."""
    texts = [name for name in files if name.lower().endswith((".csv", ".tsv"))]
    return texts or [name for name in files if name.lower().endswith(WORKBOOKS) and not name.startswith("~$")]


def _find_table(request: Request) -> Path:
    def find(folder: Path, folders: list[str], files: list[str]) -> Path | None:
        tables = tables_among(files)
        chosen = [name for name in tables if Path(name).stem.lower() in SPLIT_NAMES[request.split]] or tables
        require(len(chosen) <= 1, f"{folder} holds {abridge(tables)}. Give the one with the labels.")
        return folder / chosen[0] if chosen else None

    if table := search(request.root, find, depth=0):
        return table
    raise InputError(f"There is no .csv file in {request.root}. Set data.table to the table of paths and labels.")


def rename_classes(dataset: Dataset, table: Path) -> Dataset:
    """The order of the classes, and so the episodes, stay the same."""
    names, warnings = new_names(dataset.class_names, table)
    return replace(dataset, class_names=names, warnings=(*dataset.warnings, *warnings))


def new_names(classes: Sequence[str], table: Path) -> tuple[tuple[str, ...], list[str]]:
    """Also returns warnings. Classes that the table does not mention keep their names."""
    rows = read_exact_table(table, _NAME_COLUMNS)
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
