"""Plantae: the 200 largest plant classes of iNaturalist 2018 (Van Horn et al., 2018)."""

import json
from dataclasses import replace

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size, in_split
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.listing import Listing, Request
from cdfsl_jax.data.locating import file_above, folder_of_classes, locate
from cdfsl_jax.data.scanning import by_file_name, class_folders, list_folder
from cdfsl_jax.data.tables import read_text
from cdfsl_jax.errors import InputError, first_line

_CLASS_COUNT = 200
_IMAGES_A_CLASS = 600


def _read(request: Request) -> Listing:
    root = request.root
    find = folder_of_classes(str.isdecimal, lambda folder: folder.name.lower() == "plantae")
    folder = locate(root, find, depth=2)
    files = class_folders(root, folder, filter(str.isdecimal, list_folder(folder)[0]))
    largest = sorted(files, key=lambda label: (len(files[label]), int(label)))[-_CLASS_COUNT:]
    return Listing(
        {
            label: by_file_name(files[label])[:_IMAGES_A_CLASS]
            for i, label in enumerate(largest)
            if in_split(i, request.split)
        },
        ["The published Plantae split had unseeded choices, so this one may differ. A novel.json gives it exactly."],
    )


def _with_species(request: Request, dataset: Dataset) -> Dataset:
    """Names the classes from iNaturalist's category file, if that is there."""
    path = file_above(request.root / dataset.ids[0], "categories.json", levels=5)
    if path is None:
        return dataset
    try:
        species = {str(category["id"]): str(category["name"]) for category in json.loads(read_text(path))}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not iNaturalist's category file ({first_line(error)}). Get it again.") from error
    return replace(dataset, class_names=tuple(species.get(label, label) for label in dataset.class_names))


PLANTAE = Benchmark(
    name="plantae",
    source="github.com/visipedia/inat_comp (2018: the training images, and categories.json for the names)",
    layout="Plantae/<category id>/",
    sizes={"train": Size(100), "val": Size(50), "test": Size(50)},
    read=_read,
    is_label=str.isdecimal,
    refine=_with_species,
)
