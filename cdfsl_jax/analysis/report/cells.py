"""The numbers of a report: each run's accuracy, its paired difference and its paper's figure, and their averages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cdfsl_jax.analysis.comparison import pair
from cdfsl_jax.analysis.report.grid import Grid, method_settings
from cdfsl_jax.analysis.report.runs import Run, find_published
from cdfsl_jax.core.errors import InputError
from cdfsl_jax.engine.results import mean_and_interval

_EPISODE_KEYS = ("seed", "episodes.way", "episodes.shot", "episodes.query", "episodes.dirichlet")


class Estimate(NamedTuple):
    mean: float
    ci95: float | None


@dataclass
class Cell:
    run: Run | None = None
    accuracy: Estimate | None = None
    is_incomplete: bool = False
    differences: list[dict[str, Any]] = field(default_factory=list)
    """From the protocol behind the reported figure, or else from the paper's main one."""
    reported: Estimate | None = None
    source: str = ""
    gain: Estimate | None = None
    paired_episodes: int | None = None
    refusal: str = ""
    """Why there is no gain, though both runs exist."""


@dataclass
class Row:
    name: str
    baseline: str | None
    cells: list[Cell]
    """One for each of the report's columns."""

    @property
    def is_transductive(self) -> bool:
        return any(cell.run.inputs["transductive"] for cell in self.cells if cell.run)


class Report(NamedTuple):
    data_sets: list[str]
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        return [*self.data_sets, "Average"] if len(self.data_sets) > 1 else self.data_sets


def build_report(grid: Grid, baseline: str | None = None) -> Report:
    """`baseline` names the row that all others are paired with."""
    data_sets = list(dict.fromkeys(data for runs in grid.values() for data in runs))
    settings = {name: method_settings(run) for name, runs in grid.items() for run in runs.values() if run}
    rows = []
    for name, runs in grid.items():
        chosen = baseline or (_own_baseline(name, settings) if name in settings else name)
        other = None if chosen == name else chosen
        cells = [_cell(runs.get(data), grid[other].get(data) if other else None) for data in data_sets]
        for data, cell in zip(data_sets, cells, strict=True):
            cell.is_incomplete |= data in runs and not cell.run
        rows.append(Row(name, other, [*cells, _average(cells)] if len(cells) > 1 else cells))
    return Report(data_sets, rows)


def _own_baseline(name: str, settings: dict[str, dict[str, Any]]) -> str:
    """The same method without its intervention; else the first row with the same kind of episodes; else the first."""
    own = settings[name]

    def is_without_sink(other: dict[str, Any]) -> bool:
        sink_keys = ("method.sink", f"method.{own.get('method.sink')}.")
        rest = (key for key in own.keys() | other.keys() if not key.startswith(sink_keys))
        return other.get("method.sink") == "none" and all(own.get(key) == other.get(key) for key in rest)

    alike = [row for row, other in settings.items() if all(own[key] == other[key] for key in _EPISODE_KEYS)]
    without = [row for row in alike if row != name and is_without_sink(settings[row])]
    return (without or alike)[0] if alike[1:] else next(iter(settings))


def _cell(run: Run | None, baseline: Run | None) -> Cell:
    if not run:
        return Cell()
    mean, ci95 = mean_and_interval([score.accuracy for _, score in sorted(run.scores.items())])
    cell = Cell(run, None if mean is None else Estimate(mean, ci95), not run.is_complete)
    cell.differences = run.inputs["protocol_differences"]
    if published := find_published(run):
        cell.reported, cell.source = Estimate(published.accuracy, published.ci95), published.source
        cell.differences = [difference for difference in cell.differences if difference["key"] not in published.keys]
    if baseline:
        try:
            gain, ci95, cell.paired_episodes = pair(run.scores, baseline.scores)
            cell.gain = Estimate(gain, ci95)
        except InputError as error:
            cell.refusal = str(error)
    return cell


def _average(cells: list[Cell]) -> Cell:
    return Cell(
        accuracy=_mean([cell.accuracy for cell in cells]),
        is_incomplete=any(cell.is_incomplete for cell in cells),
        differences=[difference for cell in cells for difference in cell.differences],
        reported=_mean([cell.reported for cell in cells]),
        source=cells[0].source,
        gain=_mean([cell.gain for cell in cells]),
    )


def _mean(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Data sets count as independent. An average over only some of them could not be compared, so there is none."""
    known = [estimate for estimate in estimates if estimate]
    if len(known) < len(estimates):
        return None
    intervals = [estimate.ci95 for estimate in known if estimate.ci95 is not None]
    ci95 = math.hypot(*intervals) / len(known) if len(intervals) == len(known) else None
    return Estimate(math.fsum(estimate.mean for estimate in known) / len(known), ci95)
