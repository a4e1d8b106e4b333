"""Matches the images that a table names, perhaps by another machine's paths, to the files that are here."""

import os
from collections.abc import Callable, Collection
from functools import cache, cached_property
from pathlib import Path

from cdfsl_jax.data.scanning import composed, images_under, is_image, list_folder
from cdfsl_jax.errors import abridge, require


def stem(path: str) -> str:
    """A file's name without its folders, image suffix and letter case."""
    name = composed(path.replace("\\", "/").rpartition("/")[2]).casefold()
    return name.rpartition(".")[0] if is_image(name) else name


def finder_by_stem(root: Path, start: Path, wanted: Collection[str]) -> Callable[[str], str | None]:
    """For data sets in which no two images share a name, however those are spread over folders.

    Looks in `start`, then in each folder above it up to the root, until some are found.
    """
    stems = set(map(stem, wanted))
    found: dict[str, str] = {}
    for folder in [*(f for f in (start, *start.parents) if root in f.parents), root]:
        paths = sorted(images_under(root, folder.relative_to(root).as_posix()), key=lambda path: path.count("/"))
        # Some downloads hold every image twice. The shallowest copy is written last, and stays.
        if found := {key: path for path in reversed(paths) if (key := stem(path)) in stems}:
            break
    return lambda image: found.get(stem(image))


class PathFinder:
    """For tables of paths, where `cat/1.jpg` and `dog/1.jpg` must never be mistaken for each other."""

    def __init__(self, root: Path, table: Path) -> None:
        self._root, self._table = root, table
        self._folder_here = cache(self._find_folder)
        self._claimed: dict[str, str] = {}

    def __call__(self, listed: str) -> str | None:
        """The path from the root. `listed` has forward slashes."""
        folder, _, name = listed.rpartition("/")
        prefix, names = self._folder_here(folder)
        path = prefix + name if name in names else self._by_ending(listed)
        if path:
            first = self._claimed.setdefault(path, listed)
            require(first == listed, f"{first} and {listed} in {self._table} both match {path}. Correct the paths.")
        return path

    def _find_folder(self, folder: str) -> tuple[str, set[str]]:
        """The folder just as the table gives it, if that exists. It spares a scan of everything under the root."""
        for base in (self._root, self._table.parent):
            if os.path.isdir(base / folder):  # noqa: PTH112 (Path.is_dir raises for another user's home)
                prefix = Path(os.path.relpath(base / folder, self._root)).as_posix()
                return "" if prefix == "." else f"{prefix}/", set(list_folder(base / folder)[1])
        return "", set()

    def _by_ending(self, listed: str) -> str | None:
        """The file whose path ends most like the listed one. Its folder must match too, unless that is the root."""
        *folders, name = _parts(listed)
        key = stem(name)
        candidates = (folders and self._index.get((folders[-1], key))) or [
            path for path in self._index.get(("", key), []) if not folders or "/" not in path
        ]
        scores = {
            path: len(os.path.commonprefix([folders[::-1], _parts(f"{self._root.as_posix()}/{path}")[-2::-1]]))  # noqa: RUF071
            for path in candidates
            if not is_image(name) or _parts(path)[-1] == name
        }
        best = [path for path, score in scores.items() if score == max(scores.values())]
        require(len(best) <= 1, f"{listed} in {self._table} could be any of {abridge(best, 3)}. Give its folder too.")
        return best[0] if best else None

    @cached_property
    def _index(self) -> dict[tuple[str, str], list[str]]:
        """Images by their folder's name and their stem, and under an empty name by their stem alone."""
        index: dict[tuple[str, str], list[str]] = {}
        for path in images_under(self._root):
            *_, folder, name = _parts(f"{self._root.name}/{path}")
            for key in {(folder, stem(name)), ("", stem(name))}:
                index.setdefault(key, []).append(path)
        return index


def _parts(path: str) -> list[str]:
    return composed(path).casefold().split("/")
