"""Places365-Standard (Zhou et al., 2017): the first 200 training images of each class."""

import re
from pathlib import Path

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size, in_split
from cdfsl_jax.data.listing import SPLIT_NAMES, Listing, Request
from cdfsl_jax.data.locating import file_above, folder_of_classes, locate
from cdfsl_jax.data.scanning import by_file_name, class_folders, list_folder
from cdfsl_jax.data.tables import read_text

_CLASS = re.compile(r"[a-z_]+(-[a-z_]+)?")
_CLASS_COUNT = 365
_IMAGES_A_CLASS = 200
_CATEGORY_FILE = "categories_places365.txt"


def _read(request: Request) -> Listing:
    root = request.root
    folder = locate(root, folder_of_classes(_CLASS.fullmatch, _is_training_folder), depth=2, name="places")
    present = [name for name in list_folder(folder)[0] if _CLASS.fullmatch(name)]
    everything = present if len(present) == _CLASS_COUNT else _listed_categories(folder)
    chosen = {name for index, name in enumerate(sorted(everything or present)) if in_split(index, request.split)}
    files = {}
    for name in filter(chosen.__contains__, present):
        files[name] = by_file_name(class_folders(root, folder, [name])[name])[:_IMAGES_A_CLASS]
    warning = (
        f"With {len(present)} of the {_CLASS_COUNT} class folders, the split is not the benchmark's. "
        f"Put {_CATEGORY_FILE} beside {folder} to get it."
    )
    return Listing(files, [] if everything else [warning])


def _is_training_folder(folder: Path) -> bool:
    """Lower-case class names alone would fit many data sets."""
    if folder.name.lower() in SPLIT_NAMES["val"]:
        return False
    is_marked = "places" in folder.parent.name.lower() or file_above(folder, _CATEGORY_FILE)
    return (folder / "airfield").is_dir() or bool(folder.name.lower() == "train" and is_marked)


def _listed_categories(folder: Path) -> list[str]:
    """From lines such as `/a/arena/hockey 13` to folder names such as `arena-hockey`."""
    path = file_above(folder, _CATEGORY_FILE)
    names = [name.replace("/", "-") for name in re.findall(r"/[a-z]/([a-z_/]+)", read_text(path))] if path else []
    return names if len(names) == _CLASS_COUNT else []


PLACES = Benchmark(
    name="places",
    source="places2.csail.mit.edu (places365standard_easyformat.tar)",
    layout="places365_standard/train/<class>/",
    sizes={"train": Size(183, 36_600), "val": Size(91, 18_200), "test": Size(91, 18_200)},
    read=_read,
    is_label=_CLASS.fullmatch,
    name_of=lambda label: re.sub("[_-]", " ", label),
)
