"""Image files to 8-bit RGB, as a viewer would show them."""

from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from cdfsl_jax.core.errors import InputError, first_line

MAX_PIXELS = 120_000_000
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} megapixels"
_ZERO_IS_WHITE = 0


def read_image(path: Path) -> Image.Image:
    try:
        with path.open("rb") as file:
            return decode_image(file, str(path))
    except OSError as error:
        raise _unreadable(str(path), error.strerror or first_line(error)) from error


def decode_image(file: IO[bytes], name: str) -> Image.Image:
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(_TOO_LARGE)
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                _refuse_hidden_bands(image)
            ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    except UnidentifiedImageError as error:
        bands = _tiff_bands(file)
        reason = _too_many_bands(bands) if bands > 1 else "it is damaged, or not in a format such as JPEG or PNG"
        raise _unreadable(name, reason) from error
    except Image.DecompressionBombError as error:
        raise _unreadable(name, _TOO_LARGE) from error
    except Exception as error:  # Pillow's decoders raise many kinds of exception for a damaged file.
        raise _unreadable(name, first_line(error)) from error


def to_rgb(image: Image.Image) -> Image.Image:
    """Deep images are scaled from their full range, where Pillow would clip them. Transparency shows white."""
    if image.mode.startswith(("I", "F")):
        tiff_tags = getattr(image, "tag_v2", {})
        bits = min(tiff_tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0], 16)
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 2**bits - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
        if tiff_tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _ZERO_IS_WHITE:
            values = white - values  # Pillow does this only for 8 bits.
        image = Image.fromarray(np.round(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _refuse_hidden_bands(image: TiffImagePlugin.TiffImageFile) -> None:
    """Pillow opens some multispectral files as their first band, and says nothing."""
    if len(image.getbands()) >= 3:
        return
    if (bands := image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)) > len(image.getbands()):
        raise ValueError(_too_many_bands(bands))
    if image.is_animated:
        first_size = image.size
        image.seek(1)
        if image.size == first_size:  # Smaller pages are only previews.
            raise ValueError(_too_many_bands(image.n_frames))
        image.seek(0)


def _tiff_bands(file: IO[bytes]) -> int:
    """The number of bands of a TIFF that Pillow cannot open, or 0 for anything else."""
    with suppress(Exception):
        file.seek(0)
        tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
        return int(tags[TiffImagePlugin.SAMPLESPERPIXEL])
    return 0


def _too_many_bands(bands: int) -> str:
    return f"it has {bands} bands in a form that cannot be read as grey, RGB or CMYK"


def _unreadable(name: str, reason: str) -> InputError:
    return InputError(f"Cannot use the image {name}: {reason}. Replace it, then run the same command again.")
