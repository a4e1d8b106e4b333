"""ISIC 2018 task 3, which is HAM10000 (Tschandl, Rosendahl and Kittler, 2018; Codella et al., 2019)."""

import re
from pathlib import Path

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size
from cdfsl_jax.data.listing import Listing, Request, from_labels
from cdfsl_jax.data.locating import file_called, locate
from cdfsl_jax.data.matching import finder_by_stem, stem
from cdfsl_jax.data.tables import Row, read_table, unique_labels
from cdfsl_jax.errors import InputError

# From the diagnosis's code to the name in TIR's prompts, and the number of images.
_CLASSES = {
    "MEL": ("Melanoma", 1113),
    "NV": ("Melanocytic Nevus", 6705),
    "BCC": ("Basal Cell Carcinoma", 514),
    "AKIEC": ("Actinic Keratosis", 327),
    "BKL": ("Benign Keratosis", 1099),
    "DF": ("Dermatofibroma", 115),
    "VASC": ("Vascular Lesion", 142),
}
_ONE_HOT: dict[str, tuple[str, ...]] = {"image": ("image_id",), **dict.fromkeys(_CLASSES, ())}
_METADATA = {"image": ("image_id",), "dx": ()}
_TABLE = file_called(r"ISIC2018_Task3_Training_GroundTruth.*\.(csv|tsv)", r"HAM10000_metadata(.*\.(csv|tsv|tab))?")


def _read(request: Request) -> Listing:
    table = request.table or locate(request.root, _TABLE, depth=1, name="isic")
    rows = read_table(table, _ONE_HOT, _METADATA)
    labels = unique_labels(table, ((row.line, stem(row.cells["image"]).upper(), _label(table, row)) for row in rows))
    return from_labels(table, labels, finder_by_stem(request.root, table.parent, labels), request.root)


def _label(table: Path, row: Row) -> str:
    cells = row.cells
    if "dx" in cells:
        if cells["dx"].upper() in _CLASSES:
            return cells["dx"].upper()
        raise InputError(
            f"Line {row.line} of {table} has dx {cells['dx']!r}, not one of {', '.join(_CLASSES)}. Correct it."
        )
    ones = [code for code in _CLASSES if re.fullmatch(r"1([.,]0*)?(e[+-]?0+)?|true", cells[code].lower())]
    zeros = [code for code in _CLASSES if re.fullmatch(r"0([.,]0*)?(e[+-]?0+)?|false|", cells[code].lower())]
    if len(ones) == 1 and len(zeros) == len(_CLASSES) - 1 and not row.overflows:
        return ones[0]
    raise InputError(f"Line {row.line} of {table} must have a 1 for one diagnosis and 0 for the rest. Correct it.")


ISIC = Benchmark(
    name="isic",
    source="challenge.isic-archive.com/data (2018, task 3, training)",
    layout="the images and ISIC2018_Task3_Training_GroundTruth.csv or HAM10000_metadata.csv",
    sizes={"test": Size(7, 10_015)},
    read=_read,
    is_label=lambda label: label.upper() in _CLASSES,
    name_of=lambda label: _CLASSES[label.upper()][0],
    class_sizes=dict(_CLASSES.values()),
    reads_table=True,
)
