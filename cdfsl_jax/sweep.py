"""What a sweep file describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cdfsl_jax.errors import require


@dataclass(frozen=True)
class Sweep:
    """A table to fill: every row runs on every data set.

    Attributes:
        config: `FILE.py[:preset]`, a shipped config or one beside the sweep's file.
        rows: for each row's name, the config keys that it changes. The key `config` gives it another file.
        data: benchmarks' names, `digits`, `tfds:NAME`, or the names of your own folders of classes under `--data`.
            As a mapping, it also gives each one config keys of its own.
        settings: config keys for all rows.
        pretrain: the config of a pre-training whose models the rows use.
    """

    config: str
    rows: Mapping[str, Mapping[str, Any]]
    data: Sequence[str] | Mapping[str, Mapping[str, Any]]
    settings: Mapping[str, Any] = field(default_factory=dict)
    pretrain: str = ""

    def __post_init__(self) -> None:
        require(
            isinstance(self.rows, Mapping) and self.rows and all(isinstance(r, Mapping) for r in self.rows.values()),
            'A sweep\'s rows map names to config keys, as in {"Baseline": {"method.sink": "none"}, "TIR": {}}.',
        )
        require(self.data and not isinstance(self.data, str), 'A sweep\'s data is a list of names, as in ["eurosat"].')
