"""EuroSAT in RGB (Helber, Bischke, Dengel and Borth, 2019)."""

from pathlib import Path

import huggingface_hub

from cdfsl_jax.cache import cache_folder
from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size
from cdfsl_jax.data.decoding import read_image
from cdfsl_jax.data.download import Archive, download_and_unpack
from cdfsl_jax.data.listing import Listing, Request
from cdfsl_jax.data.locating import folder_of_classes, letters, locate, search
from cdfsl_jax.data.scanning import class_folders, images_under, list_folder
from cdfsl_jax.errors import InputError

ARCHIVE = Archive(
    huggingface_hub.hf_hub_url(
        "torchgeo/eurosat", "EuroSAT.zip", repo_type="dataset", revision="c877bcd43f099cd0196738f714544e355477f3fd"
    ),
    size=94_280_567,
    sha256="8ebea626349354c5328b142b96d0430e647051f26efc2dc974c843f25ecf70bd",
)
# From the folder's name to the name in TIR's prompts, and the number of images.
_CLASSES = {
    "annualcrop": ("Annual Crop Land", 3000),
    "forest": ("Forest", 3000),
    "herbaceousvegetation": ("Herbaceous Vegetation Land", 3000),
    "highway": ("Highway or Road", 2500),
    "industrial": ("Industrial Buildings", 2500),
    "pasture": ("Pasture Land", 2000),
    "permanentcrop": ("Permanent Crop Land", 2500),
    "residential": ("Residential Buildings", 3000),
    "river": ("River", 2500),
    "sealake": ("Sea or Lake", 3000),
}


def _is_class(label: str) -> bool:
    return letters(label) in _CLASSES


def _read(request: Request) -> Listing:
    root = request.root
    folder = search(root, folder_of_classes(_is_class, lambda f: not _first_tiff(f)), depth=1, name="eurosat")
    if folder is None:
        folder = locate(root, folder_of_classes(_is_class), depth=4)  # The multispectral archive nests deeply.
        if tiff := _first_tiff(folder):
            _refuse_multispectral(folder, tiff)
    files = class_folders(root, folder, filter(_is_class, list_folder(folder)[0]))
    return Listing({letters(label): paths for label, paths in files.items()})


def _first_tiff(folder: Path) -> Path | None:
    first = next(images_under(folder), "")
    return folder / first if first.lower().endswith((".tif", ".tiff")) else None


def _refuse_multispectral(folder: Path, tiff: Path) -> None:
    try:
        read_image(tiff)
    except InputError as error:
        raise InputError(
            f"{folder} looks like the 13-band EuroSAT: {tiff.name} cannot be read as RGB. "
            "Use the RGB version, which downloads itself if data.root is left out."
        ) from error


EUROSAT = Benchmark(
    name="eurosat",
    source="the automatic download (leave data.root out) or github.com/phelber/EuroSAT",
    layout="2750/<class>/ or EuroSAT_RGB/<class>/",
    sizes={"test": Size(10, 27_000)},
    read=_read,
    is_label=_is_class,
    name_of=lambda label: _CLASSES[letters(label)][0],
    class_sizes=dict(_CLASSES.values()),
    download=lambda: download_and_unpack(ARCHIVE, cache_folder() / "EuroSAT"),
)
