"""Class names to prompts, and the share of the text tower's work that is the same for every episode."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cdfsl_jax.cache import remembered
from cdfsl_jax.digests import digest
from cdfsl_jax.errors import InputError, abridge, require
from cdfsl_jax.methods.method import Setting
from cdfsl_jax.methods.microbatch import map_chunks
from cdfsl_jax.models.backbone import Backbone, TextEncoder, Tokenized
from cdfsl_jax.models.checkpoint import Derived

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
    return frozen_text("embeddings", text, text.module.apply, text.look_up(tokenized.ids), tokenized.ends)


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


def frozen_text(name: Any, text: TextEncoder, function: Callable[..., Any], *inputs: np.ndarray) -> Any:
    """`function(weights, *inputs)` over the rows of all classes, on the host. Tuples may come back as lists.

    For weights from files, the cache keeps the result under `name`, and a later process does not load the tower.
    """

    def compute() -> Any:
        run = jax.jit(lambda weights, rows: map_chunks(lambda part: function(weights, *part), rows, _PROMPTS_AT_ONCE))
        return jax.device_get(run(text.load_weights(), inputs))

    if not isinstance(text.load_weights, Derived):
        return compute()
    arithmetic = jax.local_devices()[0].device_kind, jax.config.values["jax_default_matmul_precision"]
    return remembered((name, text.load_weights.key, text.module, digest(inputs), arithmetic), compute)
