"""ChestX: the images of NIH ChestX-ray14 (Wang et al., 2017) that show exactly one of seven findings."""

from collections.abc import Iterator
from pathlib import Path

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size
from cdfsl_jax.data.listing import Listing, Request, from_labels
from cdfsl_jax.data.locating import file_called, letters, locate
from cdfsl_jax.data.matching import finder_by_stem
from cdfsl_jax.data.tables import read_table, unique_labels
from cdfsl_jax.errors import InputError

_CLASSES = ("atelectasis", "cardiomegaly", "effusion", "infiltration", "mass", "nodule", "pneumothorax")
_OTHER_FINDINGS = ("pneumonia", "consolidation", "edema", "emphysema", "fibrosis", "pleuralthickening", "hernia")
_FINDINGS = {*_CLASSES, *_OTHER_FINDINGS, "nofinding"}
_TABLE = file_called(r"Data_Entry_2017\.csv", r"Data_Entry_2017.*\.(csv|tsv)")


def _read(request: Request) -> Listing:
    table = request.table or locate(request.root, _TABLE, depth=0, name="chestx")
    labels = {image: label for image, label in unique_labels(table, _rows(table)).items() if label in _CLASSES}
    return from_labels(table, labels, finder_by_stem(request.root, table.parent, labels), request.root)


def _rows(table: Path) -> Iterator[tuple[int, str, str]]:
    for line, cells, _ in read_table(table, {"Image Index": (), "Finding Labels": ()}):
        findings = [letters(finding) for finding in cells["Finding Labels"].split("|")]
        # Otherwise a misspelt finding would pass for one that the benchmark leaves out.
        if not _FINDINGS.issuperset(findings):
            raise InputError(f"Line {line} of {table} has the unknown finding {cells['Finding Labels']!r}. Correct it.")
        yield line, cells["Image Index"], "|".join(findings)


CHESTX = Benchmark(
    name="chestx",
    source="nihcc.app.box.com/v/ChestXray-NIHCC or kaggle.com/datasets/nih-chest-xrays/data",
    layout="Data_Entry_2017.csv and images/ or images_001/ to images_012/",
    sizes={"test": Size(7, 25_847)},
    read=_read,
    is_label=lambda label: letters(label) in _CLASSES,
    name_of=str.capitalize,
    reads_table=True,
)
