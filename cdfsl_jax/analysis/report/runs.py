"""What a report needs of one work directory. It reads the episodes, since `results.json` lags behind a running job."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cdfsl_jax.analysis.comparison import Score
from cdfsl_jax.engine.episode_log import read_episodes
from cdfsl_jax.engine.workdir import read_config, settings_in
from cdfsl_jax.errors import InputError, first_line

CURVES = {"losses": "Training loss", "accuracy_by_step": "Accuracy of the pseudo-labels, %"}


@dataclass(frozen=True, eq=False)
class Run:
    directory: Path
    settings: dict[str, Any]
    """Those that decide results, under dotted keys."""
    inputs: dict[str, Any]
    requested: int
    scores: dict[int, Score]
    curves: dict[str, np.ndarray]
    """Means over the episodes, by step."""
    confusion: Counter[tuple[str, str]]
    """Queries by their true and their predicted class."""

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == self.requested


def read_run(directory: Path) -> Run:
    config = read_config(directory)
    scores: dict[int, Score] = {}
    totals: dict[str, Any] = {}
    confusion: Counter[tuple[str, str]] = Counter()
    try:
        inputs, count = config["inputs"], config["episodes"]["count"]
        for record in read_episodes(directory):
            if record["episode"] >= count:
                continue
            scores[record["episode"]] = Score.of(record, inputs["data"]["fingerprint"])
            totals |= {name: totals.get(name, 0) + np.array(record[name]) for name in CURVES if record.get(name)}
            names, predictions = record["classes"], (row.index(max(row)) for row in record["probabilities"])
            confusion.update((names[a], names[b]) for a, b in zip(record["labels"], predictions, strict=True))
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The run in {directory} is damaged ({first_line(error)}). Leave it out.") from error
    curves = {name: total / len(scores) for name, total in totals.items()}
    return Run(directory, settings_in(config), inputs, count, scores, curves, confusion)
