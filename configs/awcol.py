"""AWCoL: two prototypical networks that label the queries together, and learn from those labels in turns.

    python -m cdfsl_jax.main --config=configs/awcol.py

A demo for a laptop: the last blocks of an ImageNet ResNet-18 and of DINOv2-S co-learn on handwritten digits.
It takes about 80 s on two cores, and scores about 84%, against 82% for the frozen ensemble.

    python -m cdfsl_jax.main --config=configs/awcol.py:balanced

Our variant of the demo, for queries with even classes: balanced pseudo-labels, the surest first, and a support loss.

    python -m cdfsl_jax.main --config=configs/awcol.py:paper

The paper's protocol on EuroSAT, with the two ResNet10s that configs/pretrain.py makes. It needs an accelerator.
The paper reports 96.76%; nobody is known to have reproduced that.
"""

from cdfsl_jax.config import choose_preset, defaults


def get_config(preset: str = "demo"):
    config = defaults("awcol", demo=choose_preset(preset, ("demo", "balanced", "paper")) != "paper")
    if preset == "balanced":
        config.method.balance, config.method.first_share, config.method.support_weight = True, 0.3, 1.0
    if preset != "paper":
        config.model.name, config.model.image_size = "timm/resnet18.a1_in1k", 64
        config.partner.name, config.partner.image_size = "facebook/dinov2-small", 112
        config.data.view = "resize"
        config.episodes.count = 10
        config.method.steps = 20
        config.method.batch_norm = "source"
        config.method.normalize = True
        config.method.logit_scale = 10.0
        config.method.first.last_blocks = config.method.second.last_blocks = 1
        config.method.first.learning_rate = 1e-4
        config.method.second.learning_rate = 4e-3
        config.method.second.lora_rank = 16
    return config
