"""Table 3 of TIR's supplement: SigLIP2 and PE-Core, with and without TIR, at 1-shot and 5-shot.

The paper gives no rule for towers that pool by attention. Its rule for CLIP harms SigLIP2, so these rows use ours.
"""

from cdfsl_jax.config import Sweep

MODELS = {"SigLIP2": "google/siglip2-base-patch16-224", "PE-Core": "timm/PE-Core-B-16"}


def get_sweep():
    rows = {
        f"{backbone}{suffix}, {shot}-shot": {"config": f"configs/tir.py:{preset}", "model.name": model, **sink}
        for shot, preset in ((1, "paper_1shot"), (5, "paper"))
        for backbone, model in MODELS.items()
        for suffix, sink in (("", {"method.sink": "none"}), (" + centred TIR (ours)", {"method.tir.centre": "pooled"}))
    }
    return Sweep("configs/tir.py:paper", rows, data=["cropdiseases", "eurosat", "isic", "chestx"])
