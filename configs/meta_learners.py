"""The rivals in AWCoL's table, each on the model that configs/pretrain.py made with its objective.

    python -m cdfsl_jax.main --config=configs/pretrain.py --config.data.root=PATH/TO/miniImageNet \\
        --config.training.objective=gnn --config.training.models=1
    python -m cdfsl_jax.main --config=configs/meta_learners.py:gnn

The protocol is that of configs/awcol.py:paper. With configs/pretrain.py:small, a laptop can do both steps.
"""

from cdfsl_jax.config import choose_preset, defaults


def get_config(preset: str = "matching_net"):
    return defaults(choose_preset(preset, ("matching_net", "relation_net", "metaopt_net", "maml", "gnn", "tpn")))
