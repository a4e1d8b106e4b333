"""What differs between model families: the modules' settings, and the names of the tensors."""

import json
from types import SimpleNamespace
from typing import Any

from cdfsl_jax.core.cache import remembered
from cdfsl_jax.core.errors import InputError, first_line
from cdfsl_jax.models.families import hugging_face, open_clip, timm
from cdfsl_jax.models.families.architecture import Architecture, UnsupportedError, require_supported
from cdfsl_jax.models.files import OPEN_CLIP_CONFIG, ModelFiles


def read_architecture(files: ModelFiles, dtype: str) -> Architecture:
    settings = files.read_json("config.json")
    family = settings.get("model_type")
    try:
        if family in hugging_face.FAMILIES:
            completed = remembered(("config", settings), lambda: _with_defaults(files, settings))
            config = json.loads(completed, object_hook=lambda node: SimpleNamespace(**node))
            return hugging_face.FAMILIES[family](config, dtype)
        if "architecture" in settings and "pe_core" not in settings["architecture"]:
            return timm.architecture(settings, dtype)
        require_supported(files.find(OPEN_CLIP_CONFIG), f"is of type {family or settings.get('architecture')!r}")
        return open_clip.architecture(files.read_json(OPEN_CLIP_CONFIG), dtype)
    except UnsupportedError as error:
        raise InputError(
            f"Model {files.name} {error}, which is not supported; docs/methods.md lists those that are. Wrap it as a "
            "plugin (docs/extending.md), or save its embeddings from any framework and use data.name=features."
        ) from error
    except (KeyError, TypeError, AttributeError) as error:
        name = "config.json" if settings else OPEN_CLIP_CONFIG
        raise InputError(f"The {name} of {files.name} is invalid ({first_line(error)}). Download it again.") from error


def _with_defaults(files: ModelFiles, settings: dict[str, Any]) -> str:
    """A config.json leaves out the values that are transformers' defaults."""
    from transformers import AutoConfig  # Takes seconds, which a refused or a repeated command should not wait for.

    try:
        return AutoConfig.for_model(**settings).to_json_string(use_diff=False)
    except Exception as error:  # transformers validates fields with exceptions of several libraries.
        raise InputError(f"The config.json of {files.name} is invalid ({first_line(error)}). Correct it.") from error
