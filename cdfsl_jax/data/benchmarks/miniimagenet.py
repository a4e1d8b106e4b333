"""miniImageNet (Vinyals et al., 2016), in the split of Ravi and Larochelle (2017)."""

from pathlib import Path

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size
from cdfsl_jax.data.benchmarks.wordnet import LEMMAS
from cdfsl_jax.data.listing import SPLIT_NAMES, Listing, Request, from_labels
from cdfsl_jax.data.locating import locate
from cdfsl_jax.data.matching import finder_by_stem
from cdfsl_jax.data.scanning import class_folders, list_folder
from cdfsl_jax.data.tables import read_table, unique_labels
from cdfsl_jax.errors import abridge, require

_IMAGES_A_CLASS = 600
_PREVIEW_BYTES = 1 << 14


def _read(request: Request) -> Listing:
    root, names = request.root, SPLIT_NAMES[request.split]

    def find(folder: Path, folders: list[str], files: list[str]) -> Path | None:
        for name in folders:
            if name.lower() in names and any(map(LEMMAS.__contains__, list_folder(folder / name)[0])):
                return folder / name
        tables = (folder / name for name in files if name.lower().removesuffix(".csv") in names)
        return next(filter(_mentions_a_class, tables), None)

    found = request.table or locate(root, find, depth=1, name="miniimagenet")
    if found.is_dir():
        files = class_folders(root, found, list_folder(found)[0])
        _require_own_classes(found, {label for label, paths in files.items() if paths})
        return Listing({label: paths for label, paths in files.items() if label in LEMMAS})
    rows = read_table(found, {"filename": ("file", "path", "image"), "label": ("wnid", "class")})
    labels = unique_labels(found, ((row.line, row.cells["filename"], row.cells["label"].lower()) for row in rows))
    _require_own_classes(found, set(labels.values()))
    return from_labels(found, labels, finder_by_stem(root, found.parent, labels), root)


def _mentions_a_class(table: Path) -> bool:
    """Many data sets have a `train.csv`."""
    with table.open("rb") as file:
        preview = file.read(_PREVIEW_BYTES).lower()
    return any(label.encode() in preview for label in LEMMAS)


def _require_own_classes(where: Path, labels: set[str]) -> None:
    strangers = sorted(labels - LEMMAS.keys())
    require(
        not strangers,
        f"{where} has classes that are not miniImageNet's: {abridge(strangers, 3)}. "
        "Check data.root, or read it with data.name=folder or csv.",
    )


MINIIMAGENET = Benchmark(
    name="miniimagenet",
    source="image-net.org with Ravi and Larochelle's split, or a mirror",
    layout="images/ with train.csv, val.csv and test.csv, or train/, val/ and test/ of class folders",
    sizes={split: Size(count, count * _IMAGES_A_CLASS) for split, count in (("train", 64), ("val", 16), ("test", 20))},
    read=_read,
    is_label=LEMMAS.__contains__,
    name_of=LEMMAS.__getitem__,
    class_sizes=dict.fromkeys(LEMMAS.values(), _IMAGES_A_CLASS),
    reads_table=True,
)
