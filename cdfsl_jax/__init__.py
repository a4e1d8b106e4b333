"""Cross-domain few-shot image classification in JAX and Flax.

The names exported here are the public API, together with those in `cdfsl_jax.config.__all__`.
"""

from typing import TYPE_CHECKING, Any

from cdfsl_jax.analysis.cka import channel_cka, paired_cka
from cdfsl_jax.analysis.comparison import paired_difference
from cdfsl_jax.classifier.images import find_images
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import EpisodeConfig
from cdfsl_jax.data.sources import DataConfig, load_dataset
from cdfsl_jax.engine.episode_log import read_episodes
from cdfsl_jax.engine.experiment import ExecutionConfig, Experiment, PartnerConfig
from cdfsl_jax.engine.pretraining.loop import pretrain
from cdfsl_jax.engine.pretraining.settings import Pretraining, TrainingConfig
from cdfsl_jax.engine.runner import run
from cdfsl_jax.engine.workdir import Shard
from cdfsl_jax.errors import InputError
from cdfsl_jax.methods.adapters import CoopConfig, LoraConfig
from cdfsl_jax.methods.awcol import Awcol
from cdfsl_jax.methods.fast import Fast
from cdfsl_jax.methods.finetune import Finetune
from cdfsl_jax.methods.learners import LearnerConfig
from cdfsl_jax.methods.maple import MapleConfig
from cdfsl_jax.methods.method import Method, Setting, Task
from cdfsl_jax.methods.paint import PaintConfig
from cdfsl_jax.methods.protonet import ProtoNet
from cdfsl_jax.methods.registers import RegistersConfig, TestTimeRegistersConfig
from cdfsl_jax.methods.sink import Hooks, ImageBatch, Sink
from cdfsl_jax.methods.sparc import SparcConfig
from cdfsl_jax.methods.tir import TirConfig
from cdfsl_jax.methods.zero_shot import ZeroShot
from cdfsl_jax.models.backbone import Backbone
from cdfsl_jax.models.loading import ModelConfig, load_backbone

if TYPE_CHECKING:
    from cdfsl_jax.classifier.estimator import Classifier

__all__ = [
    "Awcol",
    "Backbone",
    "Classifier",
    "CoopConfig",
    "DataConfig",
    "Dataset",
    "EpisodeConfig",
    "ExecutionConfig",
    "Experiment",
    "Fast",
    "Finetune",
    "Hooks",
    "ImageBatch",
    "InputError",
    "LearnerConfig",
    "LoraConfig",
    "MapleConfig",
    "Method",
    "ModelConfig",
    "PaintConfig",
    "PartnerConfig",
    "Pretraining",
    "ProtoNet",
    "RegistersConfig",
    "Setting",
    "Shard",
    "Sink",
    "SparcConfig",
    "Task",
    "TestTimeRegistersConfig",
    "TirConfig",
    "TrainingConfig",
    "ZeroShot",
    "channel_cka",
    "find_images",
    "load_backbone",
    "load_dataset",
    "paired_cka",
    "paired_difference",
    "pretrain",
    "read_episodes",
    "run",
]


def __getattr__(name: str) -> Any:
    # scikit-learn takes a second to import, which experiments should not wait for.
    if name == "Classifier":
        from cdfsl_jax.classifier.estimator import Classifier

        return Classifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
