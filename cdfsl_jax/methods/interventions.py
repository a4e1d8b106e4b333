"""The names by which recipes refer to interventions against attention sinks."""

from typing import Protocol

from cdfsl_jax.methods.sink import Sink
from cdfsl_jax.methods.tir import TirConfig, tir
from cdfsl_jax.models.backbone import Backbone

SINKS = ("none", "tir")


class SinkOptions(Protocol):
    """The fields of a recipe that configure interventions."""

    @property
    def tir(self) -> TirConfig: ...


def make_sink(name: str, options: SinkOptions, backbone: Backbone, way: int) -> Sink | None:
    return tir(options.tir, backbone.vit, way) if name == "tir" else None
