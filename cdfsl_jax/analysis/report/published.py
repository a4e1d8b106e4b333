"""The accuracies that the two papers report, and which of them belongs beside a run.

A cell of published.csv is an accuracy, followed by its 95% interval if the paper gives one.
"""

import csv
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from cdfsl_jax.analysis.report.runs import Run
from cdfsl_jax.data.locating import letters
from cdfsl_jax.methods.tir import TirConfig

_TABLE_3_MODELS = {"SigLIP2": "google/siglip2-base-patch16-224", "PE-Core": "timm/PE-Core-B-16"}


class Published(NamedTuple):
    source: str
    accuracy: float
    ci95: float | None
    keys: frozenset[str]
    """The settings in which the paper's own row departs from its main protocol, and the run does so too."""


def find_published(run: Run) -> Published | None:
    """The figure for the same method, backbone family, shots and data set. The run may differ in anything else."""
    settings, backbone = run.settings, _backbone(run)
    if settings["episodes.way"] != 5 or settings.get("method.tir.target", "residual") != "residual":
        return None
    rows = [row for row in _rows() if row.get(settings["data.name"]) and _matches(row, settings, backbone)]
    if not rows:
        return None
    row = max(rows, key=lambda row: bool(row["adapters"]))
    keys = {"method.sink", "method.tir.weights", *["method.adapters"] * bool(row["adapters"])}
    if settings["model.name"].partition("@")[0] == _TABLE_3_MODELS.get(backbone):
        keys.add("model.name")
    accuracy, *ci95 = map(float, row[settings["data.name"]].split())
    return Published(row["source"], accuracy, ci95[0] if ci95 else None, frozenset(keys))


def _backbone(run: Run) -> str:
    """Its family, by its name. Any other model is set beside its paper's main one, and flagged as differing."""
    if run.inputs["paper"] == "AWCoL":
        return "ResNet10"
    name = letters(run.settings["model.name"])
    return next((family for family in _TABLE_3_MODELS if letters(family) in name), "CLIP")


def _matches(row: dict[str, str], settings: dict[str, Any], backbone: str) -> bool:
    ours = settings["method.name"], backbone, str(settings["episodes.shot"]), settings.get("method.sink", "")
    return (
        (row["method"], row["backbone"], row["shot"], row["sink"]) == ours
        and row["adapters"] in ("", settings.get("method.adapters"))
        and (not row["weights"] or _weights(row["weights"]) == _weights(settings["method.tir.weights"]))
    )


def _weights(table: str) -> list[float]:
    return TirConfig(weights=table).weight_by_sum(5)


@cache
def _rows() -> list[dict[str, str]]:
    return list(csv.DictReader(resources.files(__package__).joinpath("published.csv").read_text().splitlines()))
