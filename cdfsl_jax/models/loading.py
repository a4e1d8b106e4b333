"""Builds a `Backbone` from a hub name or a folder."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.errors import InputError, first_line, require, require_choice
from cdfsl_jax.models import conversion
from cdfsl_jax.models.backbone import Backbone, TextEncoder
from cdfsl_jax.models.checkpoint import Checkpoint, open_checkpoint
from cdfsl_jax.models.families import FAMILIES, LOGIT_SCALE, UNNEEDED_TENSORS, WORD_TABLE, Architecture
from cdfsl_jax.models.files import ModelFiles
from cdfsl_jax.models.positions import resample_positions
from cdfsl_jax.models.text import TextTransformer
from cdfsl_jax.models.tokenizer import load_tokenizer, tokenize
from cdfsl_jax.models.vit import VisionTransformer
from cdfsl_jax.plugins import import_plugin, is_plugin

MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class ModelConfig:
    name: str = "openai/clip-vit-base-patch16"
    """A hub name or a folder."""
    image_size: int = 0
    """In pixels; 0 is the model's own."""
    dtype: str = "auto"
    """`auto` is float32 on a CPU and bfloat16 elsewhere."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name))  # Callers may pass a Path.
        require(self.name, "model.name is empty. Give a hub name or a folder.")
        require(0 <= self.image_size <= MAX_IMAGE_SIZE, f"model.image_size must be from 0 to {MAX_IMAGE_SIZE}.")
        require_choice("model.dtype", self.dtype, ("auto", "float32", "bfloat16"))

    def resolved_dtype(self) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def load_backbone(config: ModelConfig) -> Backbone:
    """Reads only the model's settings. The weights and the tokenizer are fetched when they are first needed."""
    if is_plugin(config.name):
        return import_plugin("model.name", config.name)(config)
    files = ModelFiles(config.name)
    architecture = _read_architecture(files, config.resolved_dtype())
    vision = _at_image_size(architecture.vision, config.image_size)
    checkpoint = cache(lambda: _open_checked(files, architecture))
    preprocessor = files.read_json("preprocessor_config.json")
    text = None
    if architecture.text and architecture.text_table:
        text = _text_encoder(files, architecture.text, architecture.text_table, checkpoint)
    return Backbone(
        name=config.name,
        module=vision,
        load_weights=lambda: _vision_weights(checkpoint(), vision, architecture.vision_table),
        mean=tuple(preprocessor.get("image_mean", architecture.mean)),
        std=tuple(preprocessor.get("image_std", architecture.std)),
        text=text,
        fingerprint=lambda: checkpoint().sha256(),
    )


def _read_architecture(files: ModelFiles, dtype: str) -> Architecture:
    settings = files.read_json("config.json")
    family = settings.get("model_type") or settings.get("architecture")
    if family not in FAMILIES:
        raise InputError(
            f"Model {files.name} is of type {family!r}, which is not supported. "
            "Use CLIP or fixed-resolution SigLIP2, or DINOv2 for a method that needs no text tower."
        )
    from transformers import AutoConfig  # Takes seconds, which a refused command should not wait for.

    try:
        config = AutoConfig.for_model(**settings)
    except Exception as error:  # transformers validates fields with exceptions of several libraries.
        raise InputError(f"The config.json of {files.name} is invalid ({first_line(error)}). Correct it.") from error
    return FAMILIES[family](config, dtype)


def _at_image_size(vision: VisionTransformer, size: int) -> VisionTransformer:
    if size in (0, vision.image_size):
        return vision
    patch = vision.patch_size
    require(
        size % patch == 0,
        f"model.image_size is {size}, but the model's patches are {patch} px. "
        f"Use a multiple of that, such as {math.ceil(size / patch) * patch}.",
    )
    return vision.clone(image_size=size)


def _open_checked(files: ModelFiles, architecture: Architecture) -> Checkpoint:
    checkpoint = open_checkpoint(files)
    expected = conversion.tensor_names(architecture.vision_table, architecture.vision.spec.depth)
    if architecture.text and architecture.text_table:
        expected |= conversion.tensor_names(architecture.text_table, architecture.text.spec.depth)
        expected |= {WORD_TABLE, LOGIT_SCALE}
    conversion.check_names(checkpoint, expected, UNNEEDED_TENSORS)
    return checkpoint


def _vision_weights(checkpoint: Checkpoint, vision: VisionTransformer, table: conversion.Table) -> Any:
    stored = table["positions"]
    positions = stored._replace(
        combine=lambda tensor: resample_positions(stored.combine(tensor), vision.first_patch, vision.patches)
    )
    pixels = jax.ShapeDtypeStruct((1, vision.image_size, vision.image_size, 3), jnp.float32)
    return _weights(checkpoint, vision, table | {"positions": positions}, pixels)


def _weights(
    checkpoint: Checkpoint, tower: VisionTransformer | TextTransformer, table: conversion.Table, *inputs: Any
) -> Any:
    shapes = jax.eval_shape(lambda *inputs: tower.init(jax.random.key(0), *inputs), *inputs)["params"]
    return conversion.convert(checkpoint, table, tower.spec.depth, shapes, tower.spec.dtype)


def _text_encoder(
    files: ModelFiles, tower: TextTransformer, table: conversion.Table, checkpoint: Callable[[], Checkpoint]
) -> TextEncoder:
    tokenizer = cache(lambda: load_tokenizer(files))
    inputs = jax.ShapeDtypeStruct((1, 1, tower.spec.width), jnp.float32), jax.ShapeDtypeStruct((1,), jnp.int32)

    def look_up(ids: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(ids, return_inverse=True)
        return np.stack([checkpoint().read(WORD_TABLE, int(token)) for token in distinct])[places.reshape(ids.shape)]

    return TextEncoder(
        module=tower,
        load_weights=lambda: _weights(checkpoint(), tower, table, *inputs),
        tokenize=lambda prompts: tokenize(tokenizer(), tower, prompts),
        look_up=look_up,
        logit_scale=lambda: math.exp(checkpoint().read(LOGIT_SCALE).item()),
    )
