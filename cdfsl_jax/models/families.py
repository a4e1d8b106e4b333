"""What differs between model families: the modules' settings, and the names of the tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cdfsl_jax.core.errors import require
from cdfsl_jax.models.conversion import Rule, Table, conv_norm, dense, norm, packed_dense, patch_embedding, vector
from cdfsl_jax.models.resnet import RESNETS, ResNet
from cdfsl_jax.models.sublayers import ACTIVATIONS, TransformerSpec
from cdfsl_jax.models.text import TextTransformer
from cdfsl_jax.models.vit import VisionTransformer

LOGIT_SCALE = "logit_scale"
# Index buffers, a bias shared by all classes (which a softmax cancels), and what only pretraining uses.
UNNEEDED_TENSORS = ("position_ids", "logit_bias", "mask_token", "num_batches_tracked", "fc.weight", "fc.bias")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Architecture:
    vision: Any
    vision_table: Table
    mean: tuple[float, ...]
    std: tuple[float, ...]
    text: TextTransformer | None = None
    text_table: Table | None = None
    word_table: str = "text_model.embeddings.token_embedding.weight"
    positions: str = "bicubic"
    """What `model.positions=auto` means. Stored runs and classifiers rely on it."""


def _clip(config: Any, dtype: str) -> Architecture:
    vision, text = config.vision_config, config.text_config
    return Architecture(
        vision=VisionTransformer(
            _spec(vision, vision.intermediate_size, dtype),
            vision.image_size,
            vision.patch_size,
            pooling="class_token",
            patch_bias=False,
            norm_before_blocks=True,
            projection_width=config.projection_dim,
        ),
        vision_table={
            **_tower_table("vision_model", "post_layernorm"),
            **patch_embedding("vision_model.embeddings.patch_embedding", bias=False),
            "class_token": vector("vision_model.embeddings.class_embedding"),
            **norm("first_norm", "vision_model.pre_layrnorm"),  # The checkpoints spell it so.
            **dense("projection", "visual_projection", bias=False),
        },
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        text=_text(text, config.projection_dim, dtype, causal=True),
        text_table=_tower_table("text_model", "final_layer_norm") | dense("projection", "text_projection", bias=False),
    )


def _siglip(config: Any, dtype: str) -> Architecture:
    vision, text = config.vision_config, config.text_config
    head = "vision_model.head"
    return Architecture(
        vision=VisionTransformer(
            _spec(vision, vision.intermediate_size, dtype),
            vision.image_size,
            vision.patch_size,
            pooling="attention",
            has_class_token=False,
        ),
        vision_table={
            **_tower_table("vision_model", "post_layernorm"),
            **patch_embedding("vision_model.embeddings.patch_embedding", bias=True),
            "head/probe": vector(f"{head}.probe"),
            **packed_dense(("head/query", "head/key", "head/value"), f"{head}.attention.in_proj_"),
            **dense("head/out", f"{head}.attention.out_proj"),
            **mlp_table("head/mlp", head, "layernorm"),
        },
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        text=_text(text, text.projection_size, dtype, causal=False),
        text_table=_tower_table("text_model", "final_layer_norm") | dense("projection", "text_model.head"),
        positions="antialiased_bilinear",
    )


def _dinov2(config: Any, dtype: str) -> Architecture:
    require(not config.use_swiglu_ffn, "DINOv2 with a SwiGLU MLP (giant) is not supported. Use a smaller DINOv2.")
    block = "encoder.layer.{}"
    spec = replace(_spec(config, int(config.hidden_size * config.mlp_ratio), dtype), layer_scale=True)
    return Architecture(
        # The position embedding is stored for 518 px, but the model is published for use at 224.
        vision=VisionTransformer(spec, min(config.image_size, 224), config.patch_size, pooling="class_token"),
        vision_table={
            **patch_embedding("embeddings.patch_embeddings.projection", bias=True),
            "class_token": vector("embeddings.cls_token"),
            "positions": Rule(("embeddings.position_embeddings",), lambda positions: positions[0]),
            **norm("blocks/attention/norm", f"{block}.norm1"),
            **dense("blocks/attention/qkv", *(f"{block}.attention.attention.{x}" for x in ("query", "key", "value"))),
            **dense("blocks/attention/out", f"{block}.attention.output.dense"),
            "blocks/attention/gain": vector(f"{block}.layer_scale1.lambda1"),
            **mlp_table("blocks/mlp", block, "norm2"),
            "blocks/mlp/gain": vector(f"{block}.layer_scale2.lambda1"),
            **norm("final_norm", "layernorm"),
        },
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
    )


def timm_resnet(name: str, preprocessing: dict[str, Any], dtype: str) -> Architecture:
    """`preprocessing` is the `pretrained_cfg` of timm's config.json."""
    spec = replace(RESNETS[name], dtype=dtype)
    table = conv_norm("stem", "conv1", "bn1")
    for index, block in enumerate(spec.block_shapes()):
        ours, theirs = f"blocks_{index}", f"layer{block.stage + 1}.{block.place}"
        for layer in range(len(block.layers)):
            table |= conv_norm(f"{ours}/layer_{layer}", f"{theirs}.conv{layer + 1}", f"{theirs}.bn{layer + 1}")
        if block.shortcut_stride:
            table |= conv_norm(f"{ours}/shortcut", f"{theirs}.downsample.0", f"{theirs}.downsample.1")
    return Architecture(
        vision=ResNet(spec, preprocessing.get("input_size", [224])[-1]),
        vision_table=table,
        mean=tuple(preprocessing.get("mean", _IMAGENET_MEAN)),
        std=tuple(preprocessing.get("std", _IMAGENET_STD)),
    )


# Keyed by the `model_type` of config.json. Fixed-resolution SigLIP2 checkpoints have the type `siglip`.
FAMILIES: dict[str, Callable[[Any, str], Architecture]] = {"clip": _clip, "siglip": _siglip, "dinov2": _dinov2}


def _spec(config: Any, mlp_width: int, dtype: str) -> TransformerSpec:
    require(
        config.hidden_act in ACTIVATIONS,
        f"The model's activation {config.hidden_act!r} is not supported. Use a model with {', '.join(ACTIVATIONS)}.",
    )
    return TransformerSpec(
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        mlp_width=mlp_width,
        activation=config.hidden_act,
        epsilon=config.layer_norm_eps,
        dtype=dtype,
    )


def _text(config: Any, width: int, dtype: str, causal: bool) -> TextTransformer:
    spec = replace(_spec(config, config.intermediate_size, dtype), causal=causal)
    return TextTransformer(spec, config.max_position_embeddings, width, projection_bias=not causal)


def _tower_table(tower: str, final_norm: str) -> Table:
    block = f"{tower}.encoder.layers.{{}}"
    return {
        "positions": Rule((f"{tower}.embeddings.position_embedding.weight",)),
        **norm("blocks/attention/norm", f"{block}.layer_norm1"),
        **dense("blocks/attention/qkv", *(f"{block}.self_attn.{x}_proj" for x in "qkv")),
        **dense("blocks/attention/out", f"{block}.self_attn.out_proj"),
        **mlp_table("blocks/mlp", block, "layer_norm2"),
        **norm("final_norm", f"{tower}.{final_norm}"),
    }


def mlp_table(ours: str, theirs: str, norm_name: str) -> Table:
    return {
        **norm(f"{ours}/norm", f"{theirs}.{norm_name}"),
        **dense(f"{ours}/up", f"{theirs}.mlp.fc1"),
        **dense(f"{ours}/down", f"{theirs}.mlp.fc2"),
    }
