"""A sweep that asks whether TIR helps on SigLIP2 at the demo's scale. It takes about half an hour on two cores.

cdfsl launch local benchmarks/sink_variants.py --data=DATA  # holds EuroSAT and ISIC
"""

from cdfsl_jax.config import Sweep

ROWS = {
    "Baseline": {"method.sink": "none"},
    "TIR, centred (ours)": {},
    "TIR, published": {"method.tir.centre": "never"},
}


def get_sweep():
    return Sweep("configs/tir.py", ROWS, ["eurosat", "isic"], settings={"episodes.count": 20})
