"""From the images that a classifier is given to its method's features."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from cdfsl_jax.core.cache import digest
from cdfsl_jax.core.errors import InputError, counted, require
from cdfsl_jax.data.reading import ImageLike, Reading
from cdfsl_jax.data.views import views_of
from cdfsl_jax.engine.batches import in_lists, prefetch, prefetch_batches, progress_bar, stack_filled
from cdfsl_jax.engine.encoder import BuiltMethod, Encoder
from cdfsl_jax.engine.feature_cache import FeatureStore


@dataclass(eq=False)
class ImageEncoder:
    built: BuiltMethod
    reading: Reading
    view: str
    precision: Callable[[], Any]
    may_cache: bool

    def __post_init__(self) -> None:
        self.encoder = Encoder(self.built)

    def views(self, image: ImageLike, augment_seed: Sequence[int] = ()) -> list[Any]:
        return views_of([self.reading.read(image)], self.view, self.built.sides, augment_seed)

    def batches(self, images: Iterable[ImageLike]) -> Generator[list[tuple[ImageLike, Any]], None, None]:
        """Each image with its view, or with why it cannot be read. Only a few are held at once."""

        def load(image: ImageLike) -> tuple[ImageLike, Any]:
            try:
                return image, self.views(image)[0]
            except InputError as error:
                return image, error

        return prefetch_batches(load, images, self.encoder.batch_size)

    def digests(self, images: Sequence[ImageLike], progress: bool) -> np.ndarray:
        """[images, 32], of their pixels. Names every image that cannot be read, before any time goes into encoding."""
        digests, errors = [], []
        with progress_bar("Reading images", len(images), 0, progress and len(images) > 1000) as bar:
            for batch in self.batches(images):
                errors += [str(view) for _, view in batch if isinstance(view, InputError)]
                digests += [digest_of(view) for _, view in batch if not errors]
                bar.update(len(batch))
        heading = [f"{counted(len(errors), 'image', 'images')} cannot be read."] * (len(errors) > 1)
        require(not errors, "\n".join(heading + errors))
        return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 32)

    def encode(self, views: Sequence[Any], cached: bool = False, size: int = 0) -> Any:
        """The features of at most a batch of views, filled up to a whole batch or to that size."""
        with self.precision():
            if not (cached and self._store):
                return self.encoder.padded(views, size)
            paths = [self._store.path(digest_of(view)) for view in views]
            found: list[Any] = list(map(self._store.read, paths))
            if missing := [place for place, leaves in enumerate(found) if leaves is None]:
                computed = unstack(self.encoder.padded([views[place] for place in missing], size), len(missing))
                for place, features in zip(missing, computed, strict=True):
                    found[place] = self._store.write(paths[place], features)
        leaves = stack_filled([[leaf[0] for leaf in leaves] for leaves in found], size or self.encoder.batch_size)
        return jax.tree.unflatten(jax.tree.structure(self.encoder.shapes), leaves)

    def rows(self, views: Sequence[Any], cached: bool, size: int = 0) -> list[Any]:
        return unstack(self.encode(views, cached, size), len(views))

    def each(self, images: Sequence[ImageLike], progress: bool, seed: int | None = None) -> Iterator[Any]:
        """Every image's features, on the host and by way of the cache. With a seed, those of its augmented views."""

        def load(place: int) -> list[Any]:
            return self.views(images[place], () if seed is None else [seed, place])

        size = self.encoder.batch_size
        with (
            closing(prefetch(load, range(len(images)), 2 * size)) as loaded,
            progress_bar("Encoding images", len(images), 0, progress and len(images) > 0) as bar,
        ):
            bar.iterable = loaded
            for views in in_lists(itertools.chain.from_iterable(bar), size):
                yield from self.rows(views, cached=seed is None)

    @cached_property
    def _store(self) -> FeatureStore | None:
        return FeatureStore(self.encoder, self.view) if self.may_cache and self.built.method.cache else None


def unstack(features: Any, count: int) -> list[Any]:
    """The first rows of a batch, on the host."""
    features = jax.device_get(features)
    return [jax.tree.map(itemgetter(row), features) for row in range(count)]


def digest_of(view: Any) -> bytes:
    return bytes.fromhex(digest([view]))
