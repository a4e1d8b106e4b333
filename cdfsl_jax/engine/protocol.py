"""The two papers' protocols, and how a run differs from that of its paper."""

from dataclasses import dataclass, replace
from typing import Any

from cdfsl_jax.data.benchmarks import BENCHMARKS
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import EpisodeConfig
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.engine.experiment import Experiment, PartnerConfig, deciding_settings, differing_keys
from cdfsl_jax.engine.pretraining.settings import Pretraining
from cdfsl_jax.methods import fast
from cdfsl_jax.methods.awcol import Awcol
from cdfsl_jax.methods.finetune import Finetune
from cdfsl_jax.methods.method import Recipe
from cdfsl_jax.methods.protonet import ProtoNet
from cdfsl_jax.models import pretrained
from cdfsl_jax.models.loading import ModelConfig

_IMAGE_SIZE = 224
_COMPARED_KEYS = ("data.view", "data.class_names", "episodes.way", "episodes.query", "episodes.dirichlet", "method.")
_PRETRAINING_KEYS = (
    "model.name",
    "data.name",
    "episodes.way",
    "episodes.shot",
    "episodes.query",
    "training.episodes_per_step",
    "training.learning_rate",
    "training.normalize",
    "training.logit_scale",
)

Pairs = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Paper:
    name: str
    experiment: Experiment
    data_sets: tuple[str, ...]
    episodes_by_shot: dict[int, int]


_BSCD_FSL = ("eurosat", "cropdiseases", "isic", "chestx")
TIR = Paper("TIR", Experiment(), _BSCD_FSL, {1: 800, 5: 400})
AWCOL = Paper(
    "AWCoL",
    Experiment(
        method=Awcol(),
        model=ModelConfig(str(pretrained.model_folder(pretrained.DEFAULT_WORKDIR, 0))),
        partner=PartnerConfig(str(pretrained.model_folder(pretrained.DEFAULT_WORKDIR, 1))),
        data=DataConfig(view="crop"),
        episodes=EpisodeConfig(count=600),
    ),
    (*_BSCD_FSL, "places", "plantae", "cars", "cub"),
    {5: 600},
)
AWCOL_PROTONET = replace(
    AWCOL,
    experiment=replace(AWCOL.experiment, method=ProtoNet(normalize=False, logit_scale=1.0), partner=PartnerConfig()),
)


def paper_of(recipe: Recipe, inputs: dict[str, Any] | None = None) -> Paper:
    """Prototypes on a model of our pre-training are the ProtoNet row of AWCoL's table."""
    if isinstance(recipe, ProtoNet) and inputs and "pretraining" in inputs["weights"]:
        return AWCOL_PROTONET
    return AWCOL if isinstance(recipe, Awcol) else TIR


def default_experiment(recipe: Recipe) -> Experiment:
    """The protocol of the recipe's paper. The fast recipe has none, and takes TIR's with its own models."""
    experiment = replace(paper_of(recipe).experiment, method=recipe)
    if isinstance(recipe, fast.Fast):
        return replace(
            experiment, model=ModelConfig(fast.MODEL), partner=PartnerConfig(fast.PARTNER, fast.PARTNER_SIZE)
        )
    return experiment


def protocol_differences(experiment: Experiment, dataset: Dataset, inputs: dict[str, Any]) -> list[dict[str, Any]]:
    """One `{"key", "run", "paper"}` for each difference. The seed and the floating-point type do not count.

    `inputs` is what `config.json` holds under that name.
    """
    paper, shot = paper_of(experiment.method, inputs), experiment.episodes.shot
    pairs: Pairs = {}
    if experiment.data.name in paper.data_sets:
        complete = BENCHMARKS[experiment.data.name].sizes["test"]
        pairs["data (classes)"] = len(dataset.class_names), complete.classes
        pairs["data (images)"] = len(dataset.ids), complete.images
    else:
        pairs["data.name"] = experiment.data.name, " or ".join(paper.data_sets)
    if shot not in paper.episodes_by_shot:
        pairs["episodes.shot"] = shot, " or ".join(map(str, paper.episodes_by_shot))
    pairs["episodes.count"] = experiment.episodes.count, paper.episodes_by_shot.get(shot, paper.episodes_by_shot[5])
    pairs["model.image_size"] = inputs["image_size"], _IMAGE_SIZE
    if paper is TIR:
        pairs["model.name"] = inputs["weights"]["name"], paper.experiment.model.name
    else:
        pairs |= _source_pairs("model", inputs["weights"])
    if paper is AWCOL:
        pairs["partner.image_size"] = inputs["partner"]["image_size"], _IMAGE_SIZE
        pairs |= _source_pairs("partner", inputs["partner"])
        pairs["partner (weights)"] = (
            "the model's" if inputs["partner"]["sha256"] == inputs["weights"]["sha256"] else "its own",
            "its own",
        )

    ours, papers = (_settings(e, shot) for e in (experiment, paper.experiment))
    pairs |= {key: (ours[key], papers[key]) for key in differing_keys(ours, papers) if key.startswith(_COMPARED_KEYS)}
    return [{"key": key, "run": run, "paper": value} for key, (run, value) in sorted(pairs.items()) if run != value]


def _source_pairs(role: str, weights: dict[str, Any]) -> Pairs:
    if "pretraining" not in weights:
        return {f"{role}.name": (weights["name"], "a ResNet10 from configs/pretrain.py")}
    described, convention = weights["pretraining"], Pretraining()
    ours, papers = deciding_settings(described), deciding_settings(convention.to_dict())
    pairs = {key: (ours[key], papers[key]) for key in _PRETRAINING_KEYS}
    pairs["steps"] = described["steps"], convention.steps
    pairs["images"] = described["images"], BENCHMARKS[convention.data.name].sizes["train"].images
    pairs["model.image_size"] = described["model"]["image_size"] or _IMAGE_SIZE, _IMAGE_SIZE
    return {f"{role} (pre-training's {key})": pair for key, pair in pairs.items()}


def _settings(experiment: Experiment, shot: int) -> dict[str, Any]:
    recipe = experiment.method
    if isinstance(recipe, Finetune):
        experiment = replace(experiment, method=replace(recipe, logit_scale=recipe.scale_at(shot)))
    return deciding_settings(experiment.to_dict())
