"""The forms in which a classifier takes images: paths, folders, tables, bytes, open files, PIL images and arrays."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cdfsl_jax.core.errors import abridge, counted, require
from cdfsl_jax.data.csv_table import list_csv, loosely
from cdfsl_jax.data.folders import list_class_folders
from cdfsl_jax.data.listing import Request
from cdfsl_jax.data.reading import ImageLike
from cdfsl_jax.data.scanning import describe_ignored, images_under

PathLike = str | os.PathLike[str]
Images = PathLike | bytes | Image.Image | Iterable[Any]

_MAX_CHANNELS = 4

logger = logging.getLogger(__name__)


def find_images(*paths: PathLike) -> Iterator[Path]:
    """Each path that is a file, and the images at any depth of each that is a folder, in the order of their names."""
    for path in paths:
        require(Path(path).expanduser().exists(), f"{path} does not exist. Check the path.")
    return (image for path in paths for image in _images_of(Path(path).expanduser()))


def _images_of(path: Path) -> Iterator[Path]:
    ignored: Counter[str] = Counter()
    yield from (path / name for name in images_under(path, ignored=ignored)) if path.is_dir() else [path]
    for warning in describe_ignored(ignored):
        logger.warning("Warning: %s: %s", path, warning)


def as_sequence(images: Images) -> Sequence[ImageLike]:
    if isinstance(images, str | os.PathLike):
        found = list(find_images(images))
        require(found, f"There are no images in {images}. Check the path.")
        return found
    if isinstance(images, Image.Image | bytes | bytearray | memoryview) or hasattr(images, "read"):
        return [as_image(images)]
    if isinstance(images, np.ndarray) and images.dtype.kind in "biuf":
        is_batch = images.ndim == 4 or (images.ndim == 3 and images.shape[-1] > _MAX_CHANNELS)
        require(is_batch, f"An array of shape {images.shape} is no batch of images. Put a single image in a list.")
    return list(map(as_image, images))


def as_image(image: Any) -> ImageLike:
    """An open file is read whole, and left at the place where it was."""
    if hasattr(image, "read") and getattr(image, "seekable", bool)():
        place = image.tell()
        image.seek(0)
        content = image.read()
        image.seek(place)
        return content
    if hasattr(image, "read"):
        return image.read()
    return bytes(image) if isinstance(image, bytearray | memoryview) else image


def path_of(image: ImageLike | None) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike) else None


def name_of(image: ImageLike | None, place: int) -> str:
    return path_of(image) or f"image {place}"


def labelled_images(
    source: Any, labels: Iterable[Any] | None = None, split: str = "train", may_be_partial: bool = False
) -> tuple[Sequence[ImageLike], list[Any]]:
    """Images with their labels; or, without labels, those of a table or of a folder of class folders."""
    if labels is not None:
        images, given = as_sequence(source), list(labels)
        counts = f"{counted(len(images), 'image', 'images')} but {len(given):,} labels"
        require(len(given) == len(images), f"There are {counts}.")
        are_whole = all(isinstance(label, int | np.integer | np.bool_) for label in given)
        require(
            are_whole or all(isinstance(label, str) for label in given),
            "Labels must be all strings or all integers, one for each image.",
        )
        return images, np.array(given).tolist()
    require(isinstance(source, str | os.PathLike), "These images need labels. Give those too, or a folder or a table.")
    path = Path(source).expanduser()
    require(path.exists(), f"{source} does not exist. Give a folder with a subfolder for each class, or a table.")
    root = path if path.is_dir() else path.parent
    request = Request(root.resolve(), split, None if path.is_dir() else root.resolve() / path.name, may_be_partial)
    dataset = (list_csv if request.table else list_class_folders)(request).to_dataset(root)
    for warning in dataset.warnings:
        logger.warning("Warning: %s", warning)
    empty = [name for name, own in zip(dataset.class_names, dataset.members, strict=True) if not len(own)]
    require(
        may_be_partial or not empty,
        f"The class folders {abridge(empty)} hold no images. Add some, or remove those folders.",
    )
    return [root / name for name in dataset.ids], [dataset.class_names[label] for label in dataset.labels]


def spelled_as(classes: list[Any], labels: list[Any]) -> list[Any]:
    """Further labels for a classifier. Files give numbers as text, and a spreadsheet turns 007 into 7."""
    numbered = {int(one): one for one in classes if not isinstance(one, str) or one.isdecimal()}
    alike, spelled = {loosely(str(one)): one for one in classes}, {one: one for one in classes}
    for label in set(labels) - set(classes):
        is_number = not isinstance(label, str) or label.removeprefix("-").isdecimal()
        twin = alike.get(loosely(str(label)))
        require(is_number or twin is None, f"The label {label!r} is nearly the class {twin!r}. Spell them alike.")
        require(is_number or isinstance(classes[0], str), f"The classes are integers, and {label!r} is none.")
        own = str(label) if isinstance(classes[0], str) else int(label)
        spelled[label] = numbered.get(int(label), own) if is_number else own
    return [spelled[label] for label in labels]
