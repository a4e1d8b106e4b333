"""CUB-200-2011 (Wah et al., 2011): all images, uncropped."""

import re

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size, in_split
from cdfsl_jax.data.listing import Listing, Request
from cdfsl_jax.data.locating import folder_of_classes, locate
from cdfsl_jax.data.scanning import class_folders, list_folder

_CLASS = re.compile(r"([01]\d\d|200)\.[A-Z].*")


def _read(request: Request) -> Listing:
    root = request.root
    find = folder_of_classes(_CLASS.fullmatch, lambda folder: folder.name != "segmentations")
    folder = locate(root, find, depth=2, name="cub")
    # A folder's number is its place among all 200, so a partial copy gets the same split.
    names = [name for name in list_folder(folder)[0] if _CLASS.fullmatch(name)]
    return Listing(class_folders(root, folder, (name for name in names if in_split(int(name[:3]) - 1, request.split))))


CUB = Benchmark(
    name="cub",
    source="vision.caltech.edu/datasets/cub_200_2011",
    layout="CUB_200_2011/images/<class>/",
    sizes={"train": Size(100, 5885), "val": Size(50, 2950), "test": Size(50, 2953)},
    read=_read,
    is_label=_CLASS.fullmatch,
    name_of=lambda label: label.partition(".")[2].replace("_", " "),
)
