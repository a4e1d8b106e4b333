"""Turns prompts into the token ids that a text tower was trained on."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from cdfsl_jax.cache import remembered, stamp
from cdfsl_jax.errors import InputError, first_line, require
from cdfsl_jax.models.backbone import Tokenized
from cdfsl_jax.models.files import ModelFiles
from cdfsl_jax.models.text import TextTransformer

_FILES = (
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)


def tokenizer_of(files: ModelFiles, tower: TextTransformer) -> Callable[[Sequence[str]], Tokenized]:
    """The cache keeps the tokens of prompts, since importing transformers and reading a vocabulary take seconds."""
    tokenizer = cache(lambda: _load(files))

    def tokenize(prompts: Sequence[str]) -> Tokenized:
        # Without a vocabulary, AutoTokenizer would build an empty tokenizer and raise nothing.
        require(
            files.find("tokenizer.json") or (files.find("vocab.json") and files.find("merges.txt")),
            f"Model {files.name} has no tokenizer.json. Save its tokenizer beside the weights.",
        )
        for optional in ("tokenizer_config.json", "special_tokens_map.json"):
            files.find(optional)
        stamps = [stamp(files.folder / name) for name in _FILES if (files.folder / name).is_file()]
        return Tokenized(*remembered((stamps, tower, list(prompts)), lambda: _tokenize(tokenizer(), tower, prompts)))

    return tokenize


def _load(files: ModelFiles) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(files.folder, padding_side="right", trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises bare `Exception`s.
        raise InputError(
            f"Cannot load the tokenizer of {files.name} ({first_line(error)[:120]}). Download the model again."
        ) from error


def _tokenize(tokenizer: Any, tower: TextTransformer, prompts: Sequence[str]) -> Tokenized:
    """A causal tower is read at the end token and never sees what follows; any other needs its whole context."""
    causal = tower.spec.causal
    encoded = tokenizer(
        [prompt.lower() for prompt in prompts],  # SigLIP2 was trained on lower case, but its tokenizer keeps capitals.
        padding="longest" if causal else "max_length",
        truncation=True,
        max_length=tower.context_length,
        split_special_tokens=True,  # A class called "<eos>" is text.
        return_special_tokens_mask=True,
        return_tensors="np",
    )
    ids = encoded["input_ids"]
    ends = (ids == tokenizer.eos_token_id).argmax(axis=1) if causal else np.full(len(ids), ids.shape[1] - 1)
    return Tokenized(ids.astype(np.int32), ends.astype(np.int32), encoded["special_tokens_mask"].astype(bool))
