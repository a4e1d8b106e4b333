"""`csv`: a table of paths and labels."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from cdfsl_jax.data.listing import SPLIT_NAMES, Listing, Request
from cdfsl_jax.data.matching import PathFinder
from cdfsl_jax.data.scanning import composed, list_folder
from cdfsl_jax.data.tables import read_table, unique_labels
from cdfsl_jax.errors import InputError, abridge, require

_COLUMNS = {
    "path": ("file", "filename", "filepath", "image", "image path", "image name", "image file", "image id", "img"),
    "label": ("labels", "class", "class name", "category", "target"),
}


def list_csv(request: Request) -> Listing:
    table = request.table or _only_table(request)
    labels = unique_labels(table, _rows(table))
    require(labels, f"{table} has no rows under its header. Add one for each image.")
    spellings: dict[str, str] = {}
    for label in sorted(set(labels.values())):
        other = spellings.setdefault(" ".join(label.casefold().split()), label)
        require(other == label, f"{table} has the labels {other!r} and {label!r}. Spell them alike, or rename one.")
    find = PathFinder(request.root, table)
    paths = {image: find(image) for image in labels}
    require(
        all(paths.values()),
        f"{table} names images that are not under {request.root}: {abridge((i for i in paths if not paths[i]), 3)}. "
        "Correct those rows, or set data.root to the images' folder and data.table to the table.",
    )
    files: dict[str, list[str]] = {}
    for image, label in labels.items():
        files.setdefault(label, []).append(str(paths[image]))
    return Listing(files)


def _rows(table: Path) -> Iterator[tuple[int, str, str]]:
    for line, cells, overflows in read_table(table, _COLUMNS):
        if overflows:
            raise InputError(f"Line {line} of {table} has more cells than the header. Quote names that hold a comma.")
        yield line, cells["path"] and posixpath.normpath(cells["path"].replace("\\", "/")), composed(cells["label"])


def _only_table(request: Request) -> Path:
    tables = [name for name in list_folder(request.root)[1] if name.lower().endswith((".csv", ".tsv"))]
    chosen = [name for name in tables if Path(name).stem.lower() in SPLIT_NAMES[request.split]] or tables
    require(
        len(chosen) == 1,
        f"{request.root} holds {abridge(tables) or 'no .csv file'}. Set data.root to the table of paths and labels.",
    )
    return request.root / chosen[0]
