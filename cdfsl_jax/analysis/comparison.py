"""Paired differences between runs on the same episodes."""

import os
from pathlib import Path
from typing import NamedTuple

from cdfsl_jax.core.errors import InputError, require
from cdfsl_jax.data.scanning import file_name
from cdfsl_jax.engine.results import paired_interval
from cdfsl_jax.engine.workdir import Record, read_config, read_episodes


class PairedDifference(NamedTuple):
    mean: float
    """In points of accuracy."""
    ci95: float
    """Half the width of Student's 95% interval."""
    episodes: int


class Score(NamedTuple):
    identity: int
    """Equal for the same episode of the same data. Images count by file name, which does not depend on the layout."""
    accuracy: float

    @classmethod
    def of(cls, record: Record, data_fingerprint: str) -> "Score":
        support, query = (tuple(map(file_name, record[part])) for part in ("support", "query"))
        return cls(hash((data_fingerprint, *record["classes"], support, query)), record["accuracy"])


def paired_difference(workdir: str | os.PathLike[str], baseline: str | os.PathLike[str]) -> PairedDifference:
    """The accuracy of `workdir` minus that of `baseline`, over the episodes that both have finished."""
    ours, theirs = _scores(Path(workdir)), _scores(Path(baseline))
    try:
        return pair(ours, theirs)
    except InputError as error:
        raise InputError(
            f"{workdir} and {baseline} {error}. Run both with the same seed, data and episodes settings."
        ) from error


def pair(ours: dict[int, Score], theirs: dict[int, Score]) -> PairedDifference:
    """From the scores by episode number. A refusal's message reads on from "the two runs"."""
    shared = sorted(ours.keys() & theirs.keys())
    require(all(ours[number].identity == theirs[number].identity for number in shared), "ran on different episodes")
    require(len(shared) >= 2, "share fewer than two finished episodes")
    mean, half_width = paired_interval([ours[number].accuracy - theirs[number].accuracy for number in shared])
    return PairedDifference(mean, half_width or 0.0, len(shared))


def _scores(directory: Path) -> dict[int, Score]:
    fingerprint = read_config(directory)["inputs"]["data"]["fingerprint"]
    return {record["episode"]: Score.of(record, fingerprint) for record in read_episodes(directory)}
