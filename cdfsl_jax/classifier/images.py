"""The forms in which a classifier takes images: paths, folders, PIL images and arrays."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cdfsl_jax.core.errors import abridge, require
from cdfsl_jax.data.csv_table import list_csv
from cdfsl_jax.data.folders import list_class_folders
from cdfsl_jax.data.listing import Request
from cdfsl_jax.data.reading import ImageLike
from cdfsl_jax.data.scanning import describe_ignored, images_under

PathLike = str | os.PathLike[str]
Images = PathLike | Image.Image | Iterable[Any]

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
    if isinstance(images, Image.Image):
        return [images]
    if isinstance(images, np.ndarray) and images.dtype.kind in "biuf":
        is_batch = images.ndim == 4 or (images.ndim == 3 and images.shape[-1] > _MAX_CHANNELS)
        require(is_batch, f"An array of shape {images.shape} is no batch of images. Put a single image in a list.")
    return list(images)


def labelled_images(source: Any) -> tuple[Sequence[Path], list[str]]:
    """The images and labels of a table, or of a folder of class folders. Of `train` and `test`, it reads `train`."""
    require(isinstance(source, str | os.PathLike), "These images need labels. Give those too, or a folder or a table.")
    path = Path(source).expanduser()
    require(path.exists(), f"{source} does not exist. Give a folder with a subfolder for each class, or a table.")
    root = path if path.is_dir() else path.parent
    request = Request(root.resolve(), "train", None if path.is_dir() else root.resolve() / path.name)
    dataset = (list_csv if request.table else list_class_folders)(request).to_dataset(root)
    for warning in dataset.warnings:
        logger.warning("Warning: %s", warning)
    empty = [name for name, own in zip(dataset.class_names, dataset.members, strict=True) if not len(own)]
    require(not empty, f"The class folders {abridge(empty)} hold no images. Add some, or remove those folders.")
    return [root / name for name in dataset.ids], [dataset.class_names[label] for label in dataset.labels]
