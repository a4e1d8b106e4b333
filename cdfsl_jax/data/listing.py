"""Which files belong to which class: by class folders or by a table's labels, and how that becomes a `Dataset`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cdfsl_jax.core.errors import InputError, abridge, require
from cdfsl_jax.data.dataset import Dataset, ImageFiles
from cdfsl_jax.data.scanning import by_file_name, class_folders, composed, images_under, is_image, list_folder

# The names that people give to each split's folder, table or list.
SPLIT_NAMES = {
    "train": ("train", "base", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "novel", "testing"),
}
_MAX_DESCENT = 4


@dataclass(frozen=True)
class Request:
    root: Path
    split: str
    table: Path | None = None
    """A table or list that the user chose, in place of one that would be searched for under the root."""


@dataclass(frozen=True)
class Listing:
    files: Mapping[str, list[str]]
    """Each class's images as paths from the root, under the data set's own label for that class."""
    warnings: list[str] = field(default_factory=list)

    def to_dataset(self, root: Path, name_of: Callable[[str], str] = str) -> Dataset:
        """Classes are ordered by label and images by file name, whatever order they were found in."""
        labels = sorted(self.files, key=composed)
        ids = tuple(path for label in labels for path in by_file_name(self.files[label]))
        require(ids, f"There are no labelled images in {root}. Check data.root and data.split.")
        return Dataset(
            class_names=tuple(composed(name_of(label)) for label in labels),
            labels=np.repeat(np.arange(len(labels)), [len(self.files[label]) for label in labels]),
            ids=ids,
            load=ImageFiles(root, ids),
            warnings=tuple(self.warnings),
        )


def from_labels(table: Path, labels: Mapping[str, str], find: Callable[[str], str | None], root: Path) -> Listing:
    """The images of a table that `find` can place under the root. Those that it cannot are a warning."""
    files: dict[str, list[str]] = {}
    missing = []
    for image, label in labels.items():
        if path := find(image):
            files.setdefault(label, []).append(path)
        else:
            missing.append(image)
    require(labels, f"{table} lists no images that belong to this data set and split. Check data.name and data.split.")
    if not files:
        raise InputError(
            f"{table} lists {len(labels):,} images in {len(set(labels.values()))} classes, but none is under {root} "
            f"(such as {missing[0]}). Unpack the images there, or set data.root to their folder and data.table "
            "to that file."
        )
    warning = f"{len(missing):,} of the {len(labels):,} images in {table.name} are not here: {abridge(missing, 2)}."
    return Listing(files, [warning] if missing else [])


def list_class_folders(request: Request) -> Listing:
    root = request.root
    folder = _descend(request)
    names, files = list_folder(folder)
    require(
        names, f"{folder} has no subfolders. Set data.root to a folder with one subfolder of images for each class."
    )
    warnings = []
    if folder != root:
        warnings.append(f"The classes are the subfolders of {folder}.")
    if loose := [name for name in files if is_image(name)]:
        warnings.append(f"These images are in no class folder and are left out: {abridge(loose, 3)}.")
    classes = class_folders(root, folder, names)
    depth_of_own_images = len(folder.relative_to(root).parts) + 1
    if any(classes.values()) and all(p.count("/") > depth_of_own_images for paths in classes.values() for p in paths):
        warnings.append(f"{abridge(names, 3)} hold only further folders. If they are not classes, lower data.root.")
    return Listing(classes, warnings)


def _descend(request: Request) -> Path:
    """Steps into a lone folder that wraps the classes, and into the chosen one of `train`, `val` and `test`."""
    folder = request.root
    for _ in range(_MAX_DESCENT):
        filled = [name for name in list_folder(folder)[0] if any(images_under(folder, name))]
        wrappers = [name for name in filled if list_folder(folder / name)[0]]
        splits = {split: name for split, names in SPLIT_NAMES.items() for name in wrappers if name.lower() in names}
        if len(filled) == len(wrappers) == 1:
            folder /= wrappers[0]
        elif len(splits) > 1 or (splits and len(filled) == 2):
            require(
                request.split in splits,
                f"{folder} is divided into {abridge(filled)}, with no classes for data.split={request.split}. "
                f"Set data.split to {' or '.join(splits)}.",
            )
            folder /= splits[request.split]
        else:
            break
    return folder
