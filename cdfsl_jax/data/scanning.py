"""Finds class folders and image files, in an order that does not depend on the file system."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

# Formats that Pillow cannot read without a plug-in are listed too: such a file gets an error, not silence.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .jp2 .heic .heif".split()  # noqa: SIM905
)
_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__")


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def composed(name: str) -> str:
    """macOS stores accents apart from their letters; other systems and most tables do not."""
    return unicodedata.normalize("NFC", name)


def list_folder(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and of its other files, without hidden ones and other clutter."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in _CLUTTER:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders, key=composed), sorted(files, key=composed)


def walk(root: Path, relative: str = ".") -> Iterator[tuple[str, list[str]]]:
    """Each folder from `root / relative` down, with the names of its images. Follows links that do not lead up."""
    folder = root / relative
    if folder.is_symlink() and any(map(folder.samefile, folder.parents)):
        return
    folders, files = list_folder(folder)
    yield relative, list(filter(is_image, files))
    for name in folders:
        yield from walk(root, join(relative, name))


def images_under(root: Path, relative: str = ".") -> Iterator[str]:
    """The images at any depth of `root / relative`, as paths from the root."""
    return (join(folder, name) for folder, names in walk(root, relative) for name in names)


def join(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"


def class_folders(root: Path, folder: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """The images of the named subfolders of `folder`, as paths from the root."""
    return {name: list(images_under(root, (folder / name).relative_to(root).as_posix())) for name in names}


def file_name(path: str) -> str:
    return composed(path.rpartition("/")[2])


def by_file_name(paths: Iterable[str]) -> list[str]:
    """The order of a class's images. It disregards their folders, so that no layout changes the episodes."""
    return sorted(paths, key=lambda path: (file_name(path), composed(path)))
