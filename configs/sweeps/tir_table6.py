"""Table 6 of TIR's supplement: rules from a token's Sum to its weight. It shares its first two rows with Table 5."""

from cdfsl_jax.config import Sweep


def get_sweep():
    rows = {"Baseline": {"method.sink": "none"}, "TIR": {}, "Simple rule": {"method.tir.weights": "simple"}}
    for total, weights in ((5, (0, 0.1, 0.5)), (1, (1.5, 2, 3, 4, 5))):
        rows |= {f"Only Sum = {total}, weight {w}": {"method.tir.weights": f"{total}:{w}"} for w in weights}
    return Sweep("configs/tir.py:paper", rows, data=["cropdiseases", "eurosat", "isic", "chestx"])
