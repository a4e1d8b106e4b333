"""Table 5 of TIR's supplement: other methods against attention sinks. SPARC and PAINT are our adaptations to a ViT."""

from cdfsl_jax.config import Sweep

SINKS = {
    "Baseline": "none",
    "SPARC (adapted)": "sparc",
    "Learned registers": "registers",
    "Test-time registers": "test_time_registers",
    "PAINT (adapted)": "paint",
    "TIR": "tir",
}


def get_sweep():
    rows = {name: {"method.sink": sink} for name, sink in SINKS.items()}
    return Sweep("configs/tir.py:paper", rows, data=["cropdiseases", "eurosat", "isic", "chestx"])
