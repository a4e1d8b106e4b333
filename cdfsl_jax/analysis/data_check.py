"""Inspects a data set before a run: its classes beside the expected ones, and every image."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tqdm import tqdm

from cdfsl_jax.core.errors import InputError, abridge
from cdfsl_jax.data.benchmarks import BENCHMARKS
from cdfsl_jax.data.benchmarks.benchmark import Benchmark, Size
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import EpisodeConfig
from cdfsl_jax.data.sources import DataConfig, load_dataset
from cdfsl_jax.engine.batches import prefetch

_MAX_LISTED = 50


@dataclass(frozen=True)
class ImageFaults:
    unreadable: list[str]
    """One message for each image."""
    duplicates: list[list[tuple[str, str]]]
    """Groups of (image id, class name) with the same pixels."""


def load_splits(config: DataConfig) -> tuple[dict[str, Dataset], list[str]]:
    """The chosen split, or all those of a benchmark that has several; and the errors of those that are absent."""
    benchmark = BENCHMARKS.get(config.name)
    names_a_file = config.table or os.path.isfile(config.root)  # noqa: PTH113
    if not benchmark or config.split != "auto" or names_a_file:
        return {config.standard_split(): load_dataset(config)}, []
    splits, errors = {}, {}
    for split in benchmark.sizes:
        try:
            splits[split] = load_dataset(replace(config, split=split))
        except InputError as error:
            errors[split] = error
    if not splits:
        raise errors["test"]
    return splits, [f"No {split} split. {error}" for split, error in errors.items()]


def describe_split(name: str, split: str, dataset: Dataset) -> Iterator[str]:
    benchmark = BENCHMARKS.get(name)
    title = f"{name}, {split} split" if benchmark and len(benchmark.sizes) > 1 else name
    expected = f" (the benchmark has {benchmark.size_for(split, dataset)})" if benchmark else ""
    yield f"{title}: {Size(len(dataset.class_names), len(dataset.ids))}{expected}"
    yield from _class_table(dataset, benchmark, split)
    yield _possible_shots(dataset)
    yield from (f"Warning: {warning}" for warning in dataset.warnings)


def find_image_faults(splits: Mapping[str, Dataset]) -> ImageFaults:
    """Decodes every image. Duplicates are found across splits too, where they leak test classes into training."""

    def digest(item: tuple[Dataset, int]) -> bytes | str:
        try:
            image = item[0].load(item[1])
        except InputError as error:
            return str(error)
        return hashlib.blake2b(repr(image.size).encode() + image.tobytes(), digest_size=16).digest()

    items = [(dataset, index) for dataset in splits.values() for index in range(len(dataset.ids))]
    digests = prefetch(digest, items, ahead=64)
    unreadable, groups = [], dict[bytes, list[tuple[str, str]]]()
    for (dataset, index), result in zip(tqdm(items, "Reading images", leave=False, disable=None), digests, strict=True):
        if isinstance(result, str):
            unreadable.append(result)
        else:
            groups.setdefault(result, []).append((dataset.ids[index], dataset.class_names[dataset.labels[index]]))
    return ImageFaults(unreadable, [group for group in groups.values() if len(group) > 1])


def describe_faults(faults: ImageFaults) -> Iterator[str]:
    yield f"Unreadable images: {len(faults.unreadable) or 'none'}"
    yield from (f"  {message}" for message in faults.unreadable)
    yield f"Groups of duplicate images: {len(faults.duplicates) or 'none'}"
    conflicts_first = sorted(faults.duplicates, key=lambda group: len({name for _, name in group}) == 1)
    for group in conflicts_first[:_MAX_LISTED]:
        classes = sorted({name for _, name in group})
        conflict = f" (in different classes: {abridge(classes)})" if len(classes) > 1 else ""
        yield f"  {abridge(image for image, _ in group)}{conflict}"
    if len(faults.duplicates) > _MAX_LISTED:
        yield f"  and {len(faults.duplicates) - _MAX_LISTED} more"


def _class_table(dataset: Dataset, benchmark: Benchmark | None, split: str) -> Iterator[str]:
    counts = {name: len(own) for name, own in zip(dataset.class_names, dataset.members, strict=True)}
    expected = benchmark.class_sizes if benchmark else {}
    if benchmark and len(expected) == benchmark.sizes[split].classes:
        counts |= {name: 0 for name in expected if name not in counts}
    width = max(len("class"), *map(len, counts))
    yield f"  {'class':<{width}}  {'images':>7}" + (f"  {'expected':>8}" if expected else "")
    for name, count in counts.items():
        yield f"  {name:<{width}}  {count:>7,}" + (f"  {expected[name]:>8,}" if name in expected else "")


def _possible_shots(dataset: Dataset) -> str:
    usual = EpisodeConfig()
    sizes = sorted(map(len, dataset.members), reverse=True)
    way = min(usual.way, len(sizes))
    if way < 2:
        return "No episode is possible with one class."

    def shots(size: int) -> str:
        return f"up to {size - usual.query}-shot" if size > usual.query else "no episode"

    text = f"Possible at {way}-way with {usual.query} queries a class: {shots(sizes[-1])} with every class"
    if sizes[way - 1] > max(sizes[-1], usual.query):
        text += f"; {shots(sizes[way - 1])} with episodes.skip_small_classes"
    return text + ("." if sizes[-1] > usual.query else f". The smallest class has {sizes[-1]} images.")
