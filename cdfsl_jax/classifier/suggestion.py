"""Picks images to label: a batch that covers the pool, and most of all its doubtful parts."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cdfsl_jax.adaptation.objectives import unit
from cdfsl_jax.classifier.encoding import digest_of
from cdfsl_jax.classifier.fitting import sampled
from cdfsl_jax.classifier.learned import Learned
from cdfsl_jax.classifier.model import Output, TaskModel
from cdfsl_jax.classifier.neighbours import Space
from cdfsl_jax.core.errors import InputError, require
from cdfsl_jax.data.reading import ImageLike
from cdfsl_jax.engine.batches import progress_bar, stack_filled

MAX_POOL, MAX_COUNT = 5000, 1000
_FOR_SPACE = 500

logger = logging.getLogger(__name__)


class Pick(NamedTuple):
    place: int
    probabilities: np.ndarray


def check_count(count: int) -> None:
    require(1 <= count <= MAX_COUNT, f"The count must be from 1 to {MAX_COUNT:,}.")


def informative(learned: Learned, images: Sequence[ImageLike], count: int, progress: bool) -> list[Pick]:
    places = sampled(range(len(images)), MAX_POOL, learned.model.experiment.seed)
    outputs = (one for _, one in learned.outputs((images[place] for place in places), described=True, cached=True))
    return _pick(zip(places, outputs, strict=True), len(places), learned.examples, count, progress)


def typical(model: TaskModel, images: Sequence[ImageLike], count: int, progress: bool) -> list[Pick]:
    places, describer = sampled(range(len(images)), MAX_POOL, model.experiment.seed), model.describer

    def outputs() -> Iterator[Output | InputError]:
        for batch in describer.batches(images[place] for place in places):
            views = [view for _, view in batch if not isinstance(view, InputError)]
            rows = iter(describer.rows(views, cached=True) if views else ())
            for _, view in batch:
                yield view if isinstance(view, InputError) else Output(np.zeros(0), digest_of(view), next(rows))

    return _pick(zip(places, outputs(), strict=True), len(places), None, count, progress)


def _pick(outputs: Iterable[tuple[int, Any]], total: int, examples: Any, count: int, progress: bool) -> list[Pick]:
    seen = set(map(bytes, examples.digests[: len(examples.labels)])) if examples else set()

    def candidates() -> Iterator[tuple[Pick, Any]]:
        with progress_bar("Looking at the pool", total, 0, progress) as bar:
            bar.iterable = outputs
            for place, output in bar:
                if isinstance(output, InputError):
                    logger.warning("Warning: %s", output)
                elif output.digest not in seen:
                    seen.add(output.digest)
                    yield Pick(place, output.probabilities), output.vectors

    pool = candidates()
    first = list(itertools.islice(pool, _FOR_SPACE))
    require(first, "No image is left to suggest: each is an example already, or cannot be read. Give others.")
    space = Space(stack_filled([vectors for _, vectors in first], 0))
    picks, embeddings = zip(*((pick, space(vectors)) for pick, vectors in itertools.chain(first, pool)), strict=True)
    if len(picks) < count:
        logger.warning("Only %d images are left to suggest.", len(picks))
    labelled = space(examples.vectors_of(slice(len(examples.references)))) if examples else None
    probabilities = np.array([pick.probabilities for pick in picks])
    return [picks[row] for row in cover(np.array(embeddings), labelled, probabilities, count)]


def cover(pool: np.ndarray, labelled: np.ndarray | None, probabilities: np.ndarray, count: int) -> list[int]:
    """Rows of `pool`. Each in turn adds most to the doubtful images' likeness with their nearest labelled one."""
    centre = pool.mean(axis=0)
    pool = np.asarray(unit(pool - centre))
    likeness, covered, doubt = pool @ pool.T, np.zeros(len(pool), np.float32), np.ones(len(pool), np.float32)
    if labelled is not None:
        covered = np.max(pool @ np.asarray(unit(labelled - centre)).T, axis=1, initial=0)
    if labelled is not None and probabilities.size:
        second, first = np.sort(probabilities)[:, -2:].T
        rarity = probabilities @ (1 / np.maximum(probabilities.mean(axis=0), 1e-6))
        # A batch that outnumbers the examples would change the classifier's doubts, so they count for less in it.
        doubt = (rarity * (1 - first + second + 1e-3) ** min(len(labelled) / count, 1) ** 3).astype(np.float32)
    rows: list[int] = []
    for _ in range(min(count, len(pool))):
        gains = np.maximum(likeness - covered, 0) @ doubt
        gains[rows] = -1
        rows.append(int(gains.argmax()))
        covered = np.maximum(covered, likeness[rows[-1]])
    return rows
