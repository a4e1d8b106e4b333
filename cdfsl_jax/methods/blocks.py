"""Choices of blocks, written as text so that a flag can override them."""

import re

from cdfsl_jax.errors import InputError, require


def block_ranges(key: str, text: str) -> list[range] | None:
    """Reads `8,10`, `8-11` or a mix of both. `all` gives None."""
    if text.strip() == "all":
        return None
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise InputError(f"{key} cannot be {text!r}. Write all, 8-11 or 8,10; blocks count from 0.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def choose_blocks(key: str, text: str, depth: int) -> tuple[int, ...]:
    ranges = block_ranges(key, text) or [range(depth)]
    require(
        all(blocks.stop <= depth for blocks in ranges),
        f"{key} is {text}, but that tower has {depth} blocks. Choose from 0 to {depth - 1}.",
    )
    return tuple(sorted({block for blocks in ranges for block in blocks}))
