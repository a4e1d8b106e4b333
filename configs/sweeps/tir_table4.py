"""Table 4 of TIR's supplement: each adapter alone on CLIP, with and without TIR."""

from cdfsl_jax.config import Sweep

ADAPTERS = {"CoOp": "coop", "LoRA (text)": "lora_text", "MaPLe": "maple", "LoRA (vision)": "lora_vision"}


def get_sweep():
    rows = {
        name + suffix: {"method.adapters": adapter, "method.sink": sink}
        for name, adapter in ADAPTERS.items()
        for suffix, sink in (("", "none"), (" + TIR", "tir"))
    }
    return Sweep("configs/tir.py:paper", rows, data=["cropdiseases", "eurosat", "isic", "chestx"])
