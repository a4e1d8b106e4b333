"""scikit-learn's bundled copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998): 1,797 images of 8 x 8."""

import numpy as np
from PIL import Image

from cdfsl_jax.data.dataset import Dataset

_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_FULL_INK = 16


def load_digits() -> Dataset:
    from sklearn import datasets  # Takes a second, which other data sets should not wait for.

    digits = datasets.load_digits()
    pixels = np.round(digits.images * 255 / _FULL_INK).astype(np.uint8)
    return Dataset(
        class_names=tuple(f"handwritten {word}" for word in _WORDS),
        labels=digits.target,
        ids=tuple(str(index) for index in range(len(pixels))),
        load=lambda index: Image.fromarray(pixels[index]).convert("RGB"),
    )
