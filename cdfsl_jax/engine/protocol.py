"""How a run differs from the protocol of the TIR paper."""

from dataclasses import replace
from typing import Any

from cdfsl_jax.data.benchmarks import BENCHMARKS
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.engine.experiment import Experiment, deciding_settings, differing_keys
from cdfsl_jax.methods.finetune import Finetune

PAPER = "TIR"
_DATA_SETS = ("eurosat", "cropdiseases", "isic", "chestx")
_EPISODES_BY_SHOT = {1: 800, 5: 400}
_IMAGE_SIZE = 224
_COMPARED_KEYS = (
    "model.name",
    "data.view",
    "data.class_names",
    "episodes.way",
    "episodes.query",
    "episodes.dirichlet",
    "method.",
)


def protocol_differences(experiment: Experiment, dataset: Dataset, image_size: int) -> list[dict[str, Any]]:
    """One `{"key", "run", "paper"}` for each difference. The seed and the floating-point type do not count."""
    shot, count = experiment.episodes.shot, experiment.episodes.count
    pairs: dict[str, tuple[Any, Any]] = {}
    if experiment.data.name in _DATA_SETS:
        complete = BENCHMARKS[experiment.data.name].sizes["test"]
        pairs["data (classes)"] = len(dataset.class_names), complete.classes
        pairs["data (images)"] = len(dataset.ids), complete.images
    else:
        pairs["data.name"] = experiment.data.name, " or ".join(_DATA_SETS)
    if shot not in _EPISODES_BY_SHOT:
        pairs["episodes.shot"] = shot, "1 or 5"
    pairs["episodes.count"] = count, _EPISODES_BY_SHOT.get(shot, _EPISODES_BY_SHOT[5])
    pairs["model.image_size"] = image_size, _IMAGE_SIZE

    ours, papers = (_settings(e, shot) for e in (experiment, Experiment()))
    for key in differing_keys(ours, papers):
        if key.startswith(_COMPARED_KEYS):
            pairs[key] = ours[key], papers[key]
    return [{"key": key, "run": run, "paper": paper} for key, (run, paper) in sorted(pairs.items()) if run != paper]


def _settings(experiment: Experiment, shot: int) -> dict[str, Any]:
    recipe = experiment.method
    if isinstance(recipe, Finetune):
        experiment = replace(experiment, method=replace(recipe, logit_scale=recipe.scale_at(shot)))
    return deciding_settings(experiment.to_dict())
