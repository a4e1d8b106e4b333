"""Paired differences between runs on the same episodes."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from cdfsl_jax.data.scanning import file_name
from cdfsl_jax.engine.episode_log import read_episodes
from cdfsl_jax.engine.results import paired_interval
from cdfsl_jax.engine.workdir import read_config
from cdfsl_jax.errors import require


class PairedDifference(NamedTuple):
    mean: float
    """In points of accuracy."""
    ci95: float
    """Half the width of Student's 95% interval."""
    episodes: int


def paired_difference(workdir: str | os.PathLike[str], baseline: str | os.PathLike[str]) -> PairedDifference:
    """The accuracy of `workdir` minus that of `baseline`, over the episodes that both have finished."""
    ours, theirs = _episodes(Path(workdir)), _episodes(Path(baseline))
    shared = sorted(ours.keys() & theirs.keys())
    require(len(shared) >= 2, f"{workdir} and {baseline} share {len(shared)} episodes. A comparison needs two or more.")
    require(
        all(ours[number][0] == theirs[number][0] for number in shared),
        f"{workdir} and {baseline} ran on different episodes. Give both the same seed, data and episodes settings.",
    )
    mean, half_width = paired_interval([ours[number][1] - theirs[number][1] for number in shared])
    return PairedDifference(mean, half_width or 0.0, len(shared))


def _episodes(directory: Path) -> dict[int, tuple[Any, float]]:
    """Each episode's identity and accuracy. Images count by file name, which does not depend on the layout."""
    fingerprint = read_config(directory)["inputs"]["data"]["fingerprint"]
    episodes = {}
    for record in read_episodes(directory):
        support, query = (tuple(map(file_name, record[part])) for part in ("support", "query"))
        episodes[record["episode"]] = hash((fingerprint, *record["classes"], support, query)), record["accuracy"]
    return episodes
