"""Our own recipe: ridge regression on frozen descriptions from two ViTs, with the class names as a prior.

It takes no gradient. `descriptors` says what is taken from the models, and `regression` what is done with it.
"""

import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax

from cdfsl_jax.adaptation.prompts import DEFAULT_TEMPLATE, are_words, check_template, embed_classes
from cdfsl_jax.adaptation.recipe import Paper, Setting
from cdfsl_jax.core.errors import require, require_choice
from cdfsl_jax.core.method import Method, Pairwise, Predictor
from cdfsl_jax.methods.fast.descriptors import MAX_VIEWS, describe
from cdfsl_jax.methods.fast.regression import Regression, stored_parts
from cdfsl_jax.methods.papers import TIR

_OF_MODEL = ("output", "mean", "spread", "peak", "covariance")
_OF_PARTNER = ("summary", "peak")
DESCRIPTORS = (*_OF_MODEL, *(f"partner_{name}" for name in _OF_PARTNER))
MAX_ROUNDS = 1000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fast:
    """Ridge regression on frozen descriptions from one or two ViTs. Other models give only the descriptor `output`."""

    usual_settings: ClassVar = {
        "model.name": "google/siglip2-base-patch16-224",
        "partner.name": "facebook/dinov2-small",
        "partner.image_size": 112,
    }

    transductive: bool = False
    descriptors: str = ",".join(DESCRIPTORS)
    views: int = 1
    """How many of upright, turned by 90 degrees, mirrored and upside down the model sees."""
    partner_views: int = 4
    text_weight: float = 5.0
    """The factor on the cosine with each class's prompt. 0 ignores the names."""
    prompt: str = DEFAULT_TEMPLATE
    ridge: float = 0.03
    rounds: int = 6
    query_ridge: float = 0.12
    """Takes the place of `ridge` once the queries have labels."""

    def __post_init__(self) -> None:
        names = {name.strip() for name in self.descriptors.split(",")}
        for name in sorted(names):
            require_choice("method.descriptors", name, DESCRIPTORS)
        object.__setattr__(self, "descriptors", ",".join(name for name in DESCRIPTORS if name in names))
        for key in ("views", "partner_views"):
            require(1 <= getattr(self, key) <= MAX_VIEWS, f"method.{key} must be from 1 to {MAX_VIEWS}.")
        for key in ("ridge", "query_ridge"):
            require(1e-4 <= getattr(self, key) < math.inf, f"method.{key} must be a finite number, 0.0001 or more.")
        require(0 <= self.text_weight < math.inf, "method.text_weight must be a finite number, 0 or more.")
        require(1 <= self.rounds <= MAX_ROUNDS, f"method.rounds must be from 1 to {MAX_ROUNDS}.")
        check_template(self.prompt)

    def paper_protocol(self, shot: int, on_pretraining: bool) -> Paper:
        """It has no paper, and is measured on the episodes of TIR's."""
        return TIR

    def build(self, setting: Setting) -> Method:
        backbones = [setting.backbone, *([setting.partner] if setting.partner else [])]
        sizes = tuple(backbone.image_size for backbone in backbones)
        require(
            all(backbone.has_tokens for backbone in backbones) or self.descriptors == "output",
            "These descriptors need vision transformers. Choose other models, or set method.descriptors=output.",
        )
        regression = self.regression(setting.way, has_partner=setting.partner is not None)

        def encode(frozen: Any, images: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
            """Every descriptor, used or not, so that all choices of them share one cache."""
            found = describe(setting.backbone, frozen[0], images[0], _OF_MODEL, self.views)
            if setting.partner and setting.partner.has_tokens:
                theirs = describe(setting.partner, frozen[1], images[1], _OF_PARTNER, self.partner_views)
                found |= {f"partner_{name}": value for name, value in theirs.items()}
            return found

        unseen = Predictor(
            regression.predict, lambda fitted, task: stored_parts(fitted) | {"classes": task.classes}, True
        )
        predict = regression.predict_fitted if self.transductive else unseen
        related = partial(regression.predict_related, transductive=self.transductive)
        return Method(
            class_inputs=self._class_embeddings(setting),
            frozen=[backbone.load_weights() for backbone in backbones],
            encode=encode,
            init=regression.fit,
            predict=predict,
            predict_unseen=unseen,
            leave_one_out=regression.leave_one_out,
            transductive=self.transductive,
            image_sizes=sizes,
            cache=True,
            pairwise=Pairwise(regression.relate, related, (regression.fit, predict)),
        )

    def regression(self, way: int, has_partner: bool) -> Regression:
        used = tuple(name for name in self.descriptors.split(",") if has_partner or name in _OF_MODEL)
        require(used, "method.descriptors names only those of a partner. Set partner.name, or add others.")
        return Regression(used, way, self.text_weight, self.ridge, self.query_ridge, self.rounds)

    def _class_embeddings(self, setting: Setting) -> Any:
        if not (setting.backbone.text and self.text_weight):
            return None
        if not are_words(setting.class_names):
            logger.warning("Warning: the classes have only numbers for names, so their names are not used.")
            return None
        return embed_classes(setting, self.prompt)
