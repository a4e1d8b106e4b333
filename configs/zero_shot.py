"""Zero-shot baseline: each query goes to the class whose prompt it is closest to.

    python -m cdfsl_jax.main --config=configs/zero_shot.py

The model and the episodes of the TIR demo. It takes under a minute on two cores, and scores about 60%.
The preset :paper has those of configs/tir.py:paper.
"""

from cdfsl_jax.config import choose_preset, defaults


def get_config(preset: str = "demo"):
    return defaults("zero_shot", demo=choose_preset(preset, ("demo", "paper")) == "demo")
