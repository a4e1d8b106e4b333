"""SimpleShot (Wang et al., 2019): the nearest class mean of embeddings that are centred and scaled to length 1."""

from dataclasses import dataclass

import jax

from cdfsl_jax import Method, Setting, Task, class_means, cosines, on_embeddings, unit
from cdfsl_jax.adaptation.embeddings import Fitted, check_numbers, closeness


@dataclass(frozen=True)
class SimpleShot:
    """The paper centres on its base classes. A pretrained model comes without those, so the support set stands in."""

    centre: bool = True
    cosine: bool = False
    """Compare with a class mean by the cosine, and not by the squared distance."""
    logit_scale: float = 10.0

    def __post_init__(self) -> None:
        check_numbers(self)

    def build(self, setting: Setting) -> Method:
        def fit(task: Task) -> Fitted:
            origin = self.centre * task.support.mean(axis=0)
            return {"origin": origin, "means": class_means(unit(task.support - origin), task.labels, setting.way)}

        def classify(fitted: Fitted, embeddings: jax.Array) -> jax.Array:
            compare = cosines if self.cosine else closeness
            return self.logit_scale * compare(unit(embeddings - fitted["origin"]), fitted["means"])

        return on_embeddings(setting, fit, classify)
