"""Stanford Cars (Krause et al., 2013): the training images, uncropped."""

import re
from pathlib import Path

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size, in_split
from cdfsl_jax.data.listing import Listing, Request, from_labels
from cdfsl_jax.data.locating import file_called, locate
from cdfsl_jax.data.matching import finder_by_stem
from cdfsl_jax.data.scanning import images_under
from cdfsl_jax.errors import InputError, first_line


def _read(request: Request) -> Listing:
    root = request.root
    table = request.table or locate(root, file_called(r"cars_train_annos\.mat"), depth=2, name="cars")
    labels = _labels(table, request.split)
    # The test images have the same file names, so only this folder may be searched.
    folder = locate(root, _training_folder, depth=1, name="cars")
    find = finder_by_stem(root, folder, labels)
    return from_labels(table, labels, lambda image: _inside(folder, root, find(image)), root)


def _training_folder(folder: Path, folders: list[str], files: list[str]) -> Path | None:
    return folder if folder.name.lower() == "cars_train" and any(images_under(folder)) else None


def _inside(folder: Path, root: Path, path: str | None) -> str | None:
    return path if path and (root / path).is_relative_to(folder) else None


def _labels(table: Path, split: str) -> dict[str, str]:
    from scipy.io import loadmat  # Takes half a second, which other data sets should not wait for.

    try:
        names = loadmat(str(table.with_name("cars_meta.mat")), simplify_cells=True)["class_names"]
        annotations = loadmat(str(table), simplify_cells=True)["annotations"]
        indices = {str(row["fname"]): int(row["class"]) - 1 for row in annotations}
        return {image: str(names[index]) for image, index in indices.items() if in_split(index, split)}
    except Exception as error:  # SciPy has no common base for the exceptions of a damaged file.
        raise InputError(
            f"Cannot read {table} and the cars_meta.mat beside it ({first_line(error)}). Unpack the devkit again."
        ) from error


CARS = Benchmark(
    name="cars",
    source="a mirror of Stanford Cars (cars_train.tgz and car_devkit.tgz)",
    layout="cars_train/ and devkit/cars_train_annos.mat",
    sizes={"train": Size(98, 4108), "val": Size(49, 2009), "test": Size(49, 2027)},
    read=_read,
    is_label=re.compile(r".+ (19|20)\d\d").fullmatch,  # As in Acura RL Sedan 2012.
    reads_table=True,
)
