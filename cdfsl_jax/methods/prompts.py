"""Class names to prompts, and the share of the text tower's work that is the same for every episode."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cdfsl_jax.errors import InputError, abridge, require
from cdfsl_jax.methods.method import Setting
from cdfsl_jax.methods.microbatch import map_chunks
from cdfsl_jax.models.backbone import Backbone, TextEncoder, Tokenized

DEFAULT_TEMPLATE = "a photo of a {name}."
_PROMPTS_AT_ONCE = 32


def check_template(template: str) -> None:
    require(template.count("{name}") == 1, f"method.prompt must hold {{name}} once, as in {DEFAULT_TEMPLATE!r}.")


def require_text_encoder(backbone: Backbone, user: str) -> TextEncoder:
    if backbone.text is None:
        raise InputError(
            f"{user} needs a text tower, and {backbone.name} has none. "
            "Set model.name to a CLIP, SigLIP2 or PE-Core model, or use configs/protonet.py."
        )
    return backbone.text


def are_words(names: Sequence[str]) -> bool:
    return any(character.isalpha() for name in names for character in name)


def embed_classes(text: TextEncoder, setting: Setting, template: str) -> np.ndarray:
    """The frozen tower's embedding of every class's prompt."""
    tokenized = tokenize_classes(text, setting, template)
    return for_all_classes(text.module.apply, text.load_weights(), text.look_up(tokenized.ids), tokenized.ends)


def tokenize_classes(text: TextEncoder, setting: Setting, template: str) -> Tokenized:
    names = setting.class_names
    require(
        are_words(names),
        f"The classes have only numbers for names ({abridge(names)}), which a text tower cannot use. "
        "Set data.class_names to a CSV file with the columns class and name, or use configs/protonet.py.",
    )
    tokenized = text.tokenize([template.replace("{name}", name.replace("_", " ")) for name in names])
    first_with_prompt: dict[bytes, int] = {}
    for label, ids in enumerate(tokenized.ids):
        twin = first_with_prompt.setdefault(ids.tobytes(), label)
        require(twin == label, f"The classes {names[twin]!r} and {names[label]!r} get the same prompt. Rename one.")
    return tokenized


def context_span(text: TextEncoder, tokenized: Tokenized, template: str) -> slice:
    """The positions of the words before the class name, which CoOp and MaPLe train."""
    lead = text.tokenize([template.partition("{name}")[0].strip()])
    places = np.flatnonzero(~lead.added[0])
    require(
        len(places) and (tokenized.ids[:, places] == lead.ids[0, places]).all(),
        "CoOp and MaPLe train the words before the name. Begin method.prompt with some, and a space before {name}.",
    )
    return slice(int(places[0]), int(places[-1]) + 1)


def for_all_classes(function: Callable[..., Any], weights: Any, *inputs: Any) -> Any:
    """`function(weights, *inputs)` over the rows of all classes, returned to the host."""
    run = jax.jit(lambda weights, inputs: map_chunks(lambda rows: function(weights, *rows), inputs, _PROMPTS_AT_ONCE))
    return jax.device_get(run(weights, inputs))
