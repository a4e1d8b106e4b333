"""Tunes a vision-language model's adapters on the support set, with or without a sink intervention.

The defaults are the released recipe of TIR (Yi, Zou, Li and Li, CVPR 2026). Logits are
`logit_scale * cos(image, prompt)`, and every step takes the cross-entropy over the whole support set.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import optax

from cdfsl_jax.errors import require, require_choice
from cdfsl_jax.methods import prompts
from cdfsl_jax.methods.adapters import CoopConfig, LoraConfig
from cdfsl_jax.methods.interventions import SINKS, make_sink
from cdfsl_jax.methods.method import MAX_STEPS, Method, Setting, Task
from cdfsl_jax.methods.microbatch import map_chunks, mean_loss_and_gradient
from cdfsl_jax.methods.sink import ClassTexts
from cdfsl_jax.methods.tir import TirConfig
from cdfsl_jax.methods.towers import AdaptedText, AdaptedVision, Adapters, row_keys
from cdfsl_jax.models.similarity import cosines

ADAPTERS = ("coop", "lora_text", "lora_vision")


@dataclass(frozen=True)
class Finetune:
    adapters: str = "coop,lora_text,lora_vision"
    sink: str = "tir"
    steps: int = 100
    augment: bool = True
    logit_scale: float = 0.0
    """0 is the paper's choice: 4 at 5-shot, else 2."""
    prompt: str = prompts.DEFAULT_TEMPLATE
    lora: LoraConfig = field(default_factory=LoraConfig)
    coop: CoopConfig = field(default_factory=CoopConfig)
    tir: TirConfig = field(default_factory=TirConfig)

    def __post_init__(self) -> None:
        names = sorted({name.strip() for name in self.adapters.split(",")})
        for name in names:
            require_choice("method.adapters", name, ADAPTERS)
        object.__setattr__(self, "adapters", ",".join(names))  # One spelling, so that equal runs compare equal.
        require_choice("method.sink", self.sink, SINKS)
        require(0 <= self.steps <= MAX_STEPS, f"method.steps must be from 0 to {MAX_STEPS}.")
        require(0 <= self.logit_scale < math.inf, "method.logit_scale must be above 0, or 0 for the paper's choice.")
        prompts.check_template(self.prompt)

    def scale_at(self, shot: int) -> float:
        return self.logit_scale or (4.0 if shot == 5 else 2.0)

    def build(self, setting: Setting) -> Method:
        return self.build_tuner(setting).as_method()

    def build_tuner(self, setting: Setting) -> "Tuner":
        backbone, names = setting.backbone, self.adapters.split(",")
        encoder = prompts.require_text_encoder(backbone, "TIR" if self.sink == "tir" else "Fine-tuning on prompts")
        require(encoder.module.spec.depth >= 2, "Fine-tuning needs a text tower of two blocks or more. Use another.")
        vision = AdaptedVision(
            backbone,
            lora=self.lora.for_tower("vision", backbone.vit.spec.depth) if "lora_vision" in names else None,
            sink=make_sink(self.sink, self, backbone, setting.way),
        )
        text_lora = self.lora.for_tower("text", encoder.module.spec.depth) if "lora_text" in names else None
        tokenized = prompts.tokenize_classes(encoder, setting, self.prompt)
        context = prompts.context_span(encoder, tokenized, self.prompt) if "coop" in names else None
        text = AdaptedText(encoder.module, text_lora, context)
        text_weights, class_inputs = text.encode(encoder, tokenized)
        optimizers = {name: (self.coop if name == "coop" else self.lora).optimizer() for name in names}
        return Tuner(
            recipe=self,
            setting=setting,
            vision=vision,
            text=text,
            optimizer=optax.partition(optimizers, {name: name for name in names}),
            frozen={"vision": backbone.load_weights(), "text": text_weights},
            class_inputs=class_inputs,
        )


class TuningState(NamedTuple):
    adapters: Adapters
    optimizer: optax.OptState


@dataclass(frozen=True, eq=False)
class Tuner:
    """The functions of `Finetune` for one episode."""

    recipe: Finetune
    setting: Setting
    vision: AdaptedVision
    text: AdaptedText
    optimizer: optax.GradientTransformation
    frozen: Any
    class_inputs: Any

    def as_method(self) -> Method:
        return Method(
            encode=lambda frozen, images: self.vision.encode(frozen["vision"], images),
            init=self.init,
            step=self.step,
            predict=self.predict,
            steps=self.recipe.steps,
            frozen=self.frozen,
            class_inputs=self.class_inputs,
            augment=self.recipe.augment,
        )

    def init(self, frozen: Any, task: Task, key: jax.Array) -> TuningState:
        vision_key, text_key = jax.random.split(key)
        adapters = self.vision.init(vision_key) | self.text.init(task.classes, text_key)
        return TuningState(adapters, self.optimizer.init(adapters))

    def step(self, frozen: Any, state: TuningState, task: Task, key: jax.Array) -> tuple[TuningState, jax.Array]:
        loss, gradient = self.loss_and_gradient(frozen, state.adapters, task, key)
        updates, optimizer = self.optimizer.update(gradient, state.optimizer, state.adapters)
        adapters: Any = optax.apply_updates(state.adapters, updates)
        return TuningState(adapters, optimizer), loss

    def loss_and_gradient(self, frozen: Any, adapters: Adapters, task: Task, key: jax.Array) -> tuple[jax.Array, Any]:
        """The text tower runs forward and backward once, however many microbatches of images there are."""
        vision_key, text_key = jax.random.split(key)
        vision_adapters = {name: value for name, value in adapters.items() if name == "lora_vision"}
        text_adapters = {name: value for name, value in adapters.items() if name != "lora_vision"}
        texts, pull_back = jax.vjp(lambda a: self.text.finish(frozen["text"], a, task.classes, text_key), text_adapters)

        def losses(trained: tuple[Adapters, ClassTexts], rows: Any) -> Any:
            encoded, labels, keys = rows
            logits = self._logits(frozen, *trained, encoded, keys)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

        rows = task.support, task.labels, row_keys(vision_key, len(task.labels))
        loss, (vision_gradient, texts_gradient) = mean_loss_and_gradient(
            losses, (vision_adapters, texts), rows, self.setting.microbatch
        )
        return loss, vision_gradient | pull_back(texts_gradient)[0]

    def predict(self, frozen: Any, state: TuningState, task: Task, queries: jax.Array) -> jax.Array:
        texts = self.text.finish(frozen["text"], state.adapters, task.classes, None)
        return map_chunks(
            lambda encoded: self._logits(frozen, state.adapters, texts, encoded, None), queries, self.setting.microbatch
        )

    def _logits(
        self, frozen: Any, adapters: Adapters, texts: ClassTexts, encoded: jax.Array, dropout_keys: jax.Array | None
    ) -> jax.Array:
        embeddings, _ = self.vision.finish(frozen["vision"], adapters, encoded, texts, dropout_keys)
        return self.recipe.scale_at(self.setting.shot) * cosines(embeddings, texts.final)
