"""The forms in which a classifier takes images: paths, folders, PIL images and arrays."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cdfsl_jax.core.errors import InputError, first_line, require
from cdfsl_jax.data.decoding import read_image, to_rgb
from cdfsl_jax.data.scanning import images_under

PathLike = str | os.PathLike[str]
ImageLike = PathLike | Image.Image | np.ndarray
Images = PathLike | Image.Image | Iterable[Any]

_MAX_CHANNELS = 4


def find_images(*paths: PathLike) -> Iterator[Path]:
    """Each path that is a file, and the images at any depth of each that is a folder, in the order of their names."""
    for path in paths:
        require(Path(path).expanduser().exists(), f"{path} does not exist. Check the path.")
    return (image for path in paths for image in _images_of(Path(path).expanduser()))


def _images_of(path: Path) -> Iterator[Path]:
    return (path / name for name in images_under(path)) if path.is_dir() else iter([path])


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


def as_image(image: ImageLike) -> Image.Image:
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image).expanduser())
    try:
        return to_rgb(
            ImageOps.exif_transpose(image) if isinstance(image, Image.Image) else _from_array(np.asarray(image))
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot use an image: {first_line(error)}.") from error


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))):
        raise ValueError(f"its shape is {array.shape}, not (height, width) or (height, width, 3)")
    if array.dtype == np.uint16:
        array = array / np.iinfo(np.uint16).max
    white = 1 if array.dtype.kind in "bf" else 255
    if not 0 <= array.min() <= array.max() <= white:
        span = f"{array.min():g} to {array.max():g}"
        raise ValueError(f"its values run from {span}. Give integers from 0 to 255, or floats from 0 to 1")
    return Image.fromarray(np.round(array * (255 / white)).astype(np.uint8))
