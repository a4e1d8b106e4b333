"""PE-Core (Bolya et al., 2025) in OpenCLIP's layout, as timm/PE-Core-B-16 holds it."""

from typing import Any

from cdfsl_jax.core.errors import InputError, abridge, first_line, require
from cdfsl_jax.models.conversion import Rule, Table, dense, norm, packed_dense, patch_embedding, vector
from cdfsl_jax.models.families import Architecture, mlp_table
from cdfsl_jax.models.sublayers import TransformerSpec
from cdfsl_jax.models.text import TextTransformer
from cdfsl_jax.models.vit import VisionTransformer

# The config names only a timm model. These are its sizes, under the names of timm's arguments.
_SIZE_NAMES = ("embed_dim", "depth", "num_heads", "patch_size", "img_size")
_VISION_SIZES = {
    "vit_pe_core_tiny_patch16_384": (192, 12, 3, 16, 384),
    "vit_pe_core_small_patch16_384": (384, 12, 6, 16, 384),
    "vit_pe_core_base_patch16_224": (768, 12, 12, 16, 224),
    "vit_pe_core_large_patch14_336": (1024, 24, 16, 14, 336),
}
_POOL_HEADS = 8
_TRUNK = "visual.trunk"


def pe_core(name: str, settings: dict[str, Any], dtype: str) -> Architecture:
    """`settings` is the content of open_clip_config.json."""
    try:
        model, preprocessing = settings["model_cfg"], settings.get("preprocess_cfg", {})
        vision, text = model["vision_cfg"], model["text_cfg"]
        require(
            vision.get("timm_model_name") in _VISION_SIZES,
            f"Of models in OpenCLIP's layout, only PE-Core T, S, B and L are supported, and {name} is none of them. "
            "Use a copy in the layout of transformers, with a config.json.",
        )
        return Architecture(
            vision=_vision(vision, model["embed_dim"], dtype),
            vision_table=_vision_table(),
            mean=tuple(preprocessing.get("mean", (0.5, 0.5, 0.5))),
            std=tuple(preprocessing.get("std", (0.5, 0.5, 0.5))),
            text=TextTransformer(
                _spec(text["width"], text["layers"], text["heads"], dtype, causal=True),
                text["context_length"],
                model["embed_dim"],
                projection_bias=False,
            ),
            text_table=_text_table(),
            word_table="text.token_embedding.weight",
            positions="antialiased_bicubic",
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The open_clip_config.json of {name} is invalid ({first_line(error)}). Download it again."
        ) from error


def _vision(config: dict[str, Any], embedding_width: int, dtype: str) -> VisionTransformer:
    published = dict(zip(_SIZE_NAMES, _VISION_SIZES[config["timm_model_name"]], strict=True))
    changes = config.get("timm_model_kwargs") or {}
    unknown = sorted(changes.keys() - published.keys())
    require(not unknown, f"PE-Core with other values of {abridge(unknown)} is not supported. Use the published model.")
    width, depth, heads, patch_size, image_size = (published | changes).values()
    return VisionTransformer(
        _spec(width, depth, heads, dtype),
        image_size,
        patch_size,
        pooling="attention",
        pool_heads=_POOL_HEADS,
        rotary_side=published["img_size"] // published["patch_size"],
        patch_bias=False,
        norm_before_blocks=True,
        projection_width=embedding_width,
        projection_bias=True,
    )


def _spec(width: int, depth: int, heads: int, dtype: str, causal: bool = False) -> TransformerSpec:
    return TransformerSpec(width, depth, heads, 4 * width, "gelu", epsilon=1e-5, causal=causal, dtype=dtype)


def _vision_table() -> Table:
    block, head = f"{_TRUNK}.blocks.{{}}", f"{_TRUNK}.attn_pool"
    return {
        **patch_embedding(f"{_TRUNK}.patch_embed.proj", bias=False),
        "class_token": vector(f"{_TRUNK}.cls_token"),
        "positions": Rule((f"{_TRUNK}.pos_embed",), lambda positions: positions[0]),
        **norm("first_norm", f"{_TRUNK}.norm_pre"),
        **norm("blocks/attention/norm", f"{block}.norm1"),
        **dense("blocks/attention/qkv", f"{block}.attn.qkv"),
        **dense("blocks/attention/out", f"{block}.attn.proj"),
        **mlp_table("blocks/mlp", block, "norm2"),
        **norm("final_norm", f"{_TRUNK}.norm"),
        "head/probe": vector(f"{head}.latent"),
        **dense("head/query", f"{head}.q"),
        **packed_dense(("head/key", "head/value"), f"{head}.kv."),
        **dense("head/out", f"{head}.proj"),
        **mlp_table("head/mlp", head, "norm"),
        **dense("projection", f"{_TRUNK}.head"),
    }


def _text_table() -> Table:
    block = "text.transformer.resblocks.{}"
    return {
        "positions": Rule(("text.positional_embedding",)),
        **norm("blocks/attention/norm", f"{block}.ln_1"),
        **packed_dense(("blocks/attention/qkv",), f"{block}.attn.in_proj_"),
        **dense("blocks/attention/out", f"{block}.attn.out_proj"),
        **norm("blocks/mlp/norm", f"{block}.ln_2"),
        **dense("blocks/mlp/up", f"{block}.mlp.c_fc"),
        **dense("blocks/mlp/down", f"{block}.mlp.c_proj"),
        **norm("final_norm", "text.ln_final"),
        "projection/kernel": Rule(("text.text_projection",)),
    }
