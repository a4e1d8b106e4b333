"""The contract between fine-tuning and an intervention against attention sinks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from cdfsl_jax.models.attention import AttentionFn


class ClassTexts(NamedTuple):
    """The embeddings [n, e] of an episode's prompts under the current adapters, not normalised."""

    penultimate: jax.Array
    """As if the text tower ended one block early."""
    final: jax.Array


@dataclass(frozen=True)
class Sink:
    first_block: int
    """Blocks below this one are left alone, so their output can be computed once."""
    prepare: Callable[[Any, ClassTexts, jax.Array], tuple[AttentionFn, Any]]
    """`(vision weights, texts, tokens)` to the attention function for those tokens and its first carry."""
