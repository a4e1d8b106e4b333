"""How an image becomes a square of the model's size, and the augmented views of a support image."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_CROP_MARGIN = 1.15
_MAX_DEGREES = 45
_JITTER = 0.4


def resize(image: Image.Image, side: int) -> Image.Image:
    return image.resize((side, side), Image.Resampling.BILINEAR)


def crop(image: Image.Image, side: int) -> Image.Image:
    """The BSCD-FSL test view: a resize to 1.15 times the side, then the centre."""
    large = int(side * _CROP_MARGIN)
    offset = round((large - side) / 2)
    return resize(image, large).crop((offset, offset, offset + side, offset + side))


VIEWS: dict[str, Callable[[Image.Image, int], Image.Image]] = {"resize": resize, "crop": crop}


def rotate(image: Image.Image, random: np.random.RandomState) -> Image.Image:
    return image.rotate(random.uniform(-_MAX_DEGREES, _MAX_DEGREES))


def jitter(image: Image.Image, random: np.random.RandomState) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(1 - _JITTER, 1 + _JITTER))
    return image


def flip(image: Image.Image, random: np.random.RandomState) -> Image.Image:
    return ImageOps.mirror(image) if random.uniform() < 0.5 else image


def augmented_views(image: Image.Image, random: np.random.RandomState) -> list[Image.Image]:
    """TIR's five views of a support image."""
    everything = flip(jitter(rotate(image, random), random), random)
    return [image, everything, rotate(image, random), jitter(image, random), flip(image, random)]
