"""CropDiseases: the training part of PlantVillage (Hughes and Salathe, 2015; Mohanty, Hughes and Salathe, 2016)."""

from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size
from cdfsl_jax.data.listing import SPLIT_NAMES, Listing, Request
from cdfsl_jax.data.locating import folder_of_classes, locate
from cdfsl_jax.data.scanning import class_folders, list_folder

_HELD_OUT = (*SPLIT_NAMES["val"], *SPLIT_NAMES["test"])


def _is_class(label: str) -> bool:
    return "___" in label  # As in Potato___Early_blight.


def _read(request: Request) -> Listing:
    root = request.root
    find = folder_of_classes(_is_class, lambda folder: folder == root or folder.name.lower() not in _HELD_OUT)
    folder = locate(root, find, depth=3, name="cropdiseases")
    return Listing(class_folders(root, folder, filter(_is_class, list_folder(folder)[0])))


CROPDISEASES = Benchmark(
    name="cropdiseases",
    source="kaggle.com/datasets/saroz014/plant-disease",
    layout="dataset/train/<class>/",
    sizes={"test": Size(38, 43_456)},
    read=_read,
    is_label=_is_class,
)
