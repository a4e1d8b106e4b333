"""A user's configs and sweep."""

from cdfsl_jax.config import Sweep, choose_preset, defaults, pretraining_defaults


def get_config(preset):
    if choose_preset(preset, ("plugins", "pretraining")) == "pretraining":
        config = pretraining_defaults()
        config.data.name = "digits"
        config.training.models = config.training.validation_episodes = 1
    else:
        config = defaults("tests.release.plugins:Probe")
        config.model.name = "tests.release.plugins:model"
        config.data.name, config.data.split = "tests.release.plugins:data", "7"
        config.episodes.dirichlet = 1.0
    config.episodes.count, config.episodes.way, config.episodes.shot, config.episodes.query = 2, 3, 2, 3
    return config


def get_sweep():
    rows = {"Prototypes": {"model.name": "runs/pretrain/model_0", "method.normalize": False, "method.logit_scale": 0.1}}
    settings = {"episodes.way": 3, "episodes.shot": 2, "episodes.query": 3}
    return Sweep("configs/protonet.py:paper", rows, ["colours"], settings, "user_config.py:pretraining")
