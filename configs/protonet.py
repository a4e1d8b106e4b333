"""Frozen baseline: each query goes to the class whose mean support embedding is nearest.

    python -m cdfsl_jax.main --config=configs/protonet.py

The model and the episodes of the TIR demo. It takes under a minute on two cores, and scores about 84%.
The preset :paper has those of configs/tir.py:paper. The preset :resnet10 is the ProtoNet row of AWCoL's table, on the
first model that configs/pretrain.py makes.
"""

from cdfsl_jax.config import choose_preset, defaults


def get_config(preset: str = "demo"):
    config = defaults("protonet", demo=choose_preset(preset, ("demo", "paper", "resnet10")) == "demo")
    if preset == "resnet10":
        awcol = defaults("awcol")
        config.model, config.data, config.episodes = awcol.model, awcol.data, awcol.episodes
        config.method.normalize, config.method.logit_scale = False, 1.0
    return config
