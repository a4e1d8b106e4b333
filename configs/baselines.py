"""Standard methods on frozen embeddings, with the model and the episodes of the TIR demo.

    python -m cdfsl_jax.main --config=configs/baselines.py:tim
    python -m cdfsl_jax.main --config=configs/baselines.py:tip_adapter

Each takes under a minute on two cores.
"""

from cdfsl_jax.config import choose_preset, defaults


def get_config(preset: str = "tim"):
    return defaults(choose_preset(preset, ("tim", "tip_adapter")), demo=True)
