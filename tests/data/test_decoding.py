import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from cdfsl_jax import InputError
from cdfsl_jax.data.decoding import read_image

ORANGE = (255, 102, 0)
RAMP = np.tile(np.arange(256), (4, 1))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGB", "JPG"),
        ("RGB", "webp"),
        ("RGB", "bmp"),
        ("RGBA", "png"),
        ("P", "png"),
        ("P", "gif"),
        ("CMYK", "jpg"),
        ("CMYK", "tif"),
    ],
)
def test_colour_modes_and_formats(tmp_path, mode, suffix):
    Image.new("RGB", (16, 16), ORANGE).convert(mode).save(tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(read_image(tmp_path / f"a.{suffix}"), np.full((16, 16, 3), ORANGE), atol=3)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("8.png", lambda path: Image.fromarray(RAMP.astype(np.uint8)).save(path)),
        ("alpha.png", lambda path: Image.fromarray(RAMP.astype(np.uint8)).convert("LA").save(path)),
        ("16.png", lambda path: Image.fromarray((RAMP * 257).astype(np.uint16)).save(path)),
        ("16.pgm", lambda path: path.write_bytes(b"P5 256 4 65535\n" + (RAMP * 257).astype(">u2").tobytes())),
        ("16.tif", lambda path: tifffile.imwrite(path, (RAMP * 257).astype(np.uint16))),
        ("big.tif", lambda path: tifffile.imwrite(path, (RAMP * 256 + 128).astype(np.uint16), byteorder=">")),
        (
            "inverted.tif",
            lambda path: tifffile.imwrite(path, (65535 - RAMP * 257).astype("u2"), photometric="miniswhite"),
        ),
        ("rgb16.tif", lambda path: tifffile.imwrite(path, np.dstack([RAMP * 257] * 3).astype("u2"), photometric="rgb")),
        ("float.tif", lambda path: tifffile.imwrite(path, (RAMP / 255).astype(np.float32))),
    ],
)
def test_grey_and_deep_images_keep_their_whole_range(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([RAMP] * 3))


def test_transparency_shows_white_and_not_the_hidden_colour(tmp_path):
    Image.new("RGBA", (4, 4), (*ORANGE, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getcolors() == [(16, (255, 255, 255))]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation(tmp_path, suffix):
    upright = np.zeros((48, 32, 3), np.uint8)
    upright[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    Image.fromarray(np.rot90(upright)).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_allclose(read_image(tmp_path / f"a.{suffix}"), upright, atol=8)


def png_claiming(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"")) + chunk(b"IEND", b"")


def write_truncated(path):
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-600])


def write_bands(shape, **options):
    return lambda path: tifffile.imwrite(path, np.ones(shape, np.uint16), photometric="minisblack", **options)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("name", "write", "reason"),
    [
        ("empty.jpg", lambda path: path.touch(), "damaged"),
        ("page.jpg", lambda path: path.write_text("<html>"), "damaged"),
        ("cut.jpg", write_truncated, "truncated"),
        ("cut.png", write_truncated, "truncated"),
        ("link.png", lambda path: path.symlink_to("absent.png"), "No such file"),
        ("large.png", lambda path: path.write_bytes(png_claiming(12_000)), "120 megapixels"),
        ("huge.png", lambda path: path.write_bytes(png_claiming(100_000)), "120 megapixels"),
        ("interleaved.tif", write_bands((8, 8, 13), planarconfig="contig"), "13 bands"),
        ("planes.tif", write_bands((13, 8, 8), planarconfig="separate"), "13 bands"),
        ("two.tif", write_bands((2, 8, 8), planarconfig="separate"), "2 bands"),
        ("pages.tif", write_bands((13, 8, 8)), "13 bands"),
        ("signed.tif", lambda path: tifffile.imwrite(path, np.int16([[-1000, 3000]])), "from -1000 to 3000"),
        ("nan.tif", lambda path: tifffile.imwrite(path, np.float32([[np.nan, 0]])), "from nan"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, name, write, reason):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*{reason}"):
        read_image(tmp_path / name)
