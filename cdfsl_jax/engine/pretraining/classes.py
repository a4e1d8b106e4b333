"""Divides the source's classes between training and validation."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import EpisodeConfig, usable_classes
from cdfsl_jax.data.sources import DataConfig, load_dataset
from cdfsl_jax.errors import InputError, abridge, require

_HELD_OUT_SHARE = 0.2


def divide_classes(data: DataConfig, episodes: EpisodeConfig) -> tuple[Dataset, Dataset]:
    """Validation takes the data set's `val` split if that has classes of its own; else a fifth of the classes."""
    has_splits = data.name != "digits"
    training = load_dataset(replace(data, split="train") if data.split == "auto" and has_splits else data)
    training, validation = usable_classes(training, episodes), None
    with suppress(InputError):  # Many sets have no such split. The warning below says what is used instead.
        validation = load_dataset(replace(data, split="val"))
    if validation and set(validation.class_names).isdisjoint(training.class_names):
        return training, usable_classes(validation, episodes)

    total = len(training.class_names)
    require(
        total >= 2 * episodes.way,
        f"Pre-training needs {episodes.way} classes to train on and {episodes.way} others to validate on, but the data "
        f"has {total}. Add classes, or lower episodes.way.",
    )
    count = max(episodes.way, round(_HELD_OUT_SHARE * total))
    held_out = [(2 * place + 1) * total // (2 * count) for place in range(count)]  # Neighbours are often related.
    validation = training.with_classes(held_out)
    warning = (
        f"Found no validation split with classes of its own, so these are held out: {abridge(validation.class_names)}."
    )
    training = training.with_classes(np.setdiff1d(range(total), held_out).tolist())
    return replace(training, warnings=(*training.warnings, warning)), validation
