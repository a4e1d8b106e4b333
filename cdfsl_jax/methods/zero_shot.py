"""Zero-shot classification by the cosine with each class's prompt (Radford et al., ICML 2021)."""

from dataclasses import dataclass

from cdfsl_jax.methods import prompts
from cdfsl_jax.methods.method import Method, Setting
from cdfsl_jax.models.similarity import cosines


@dataclass(frozen=True)
class ZeroShot:
    """Ignores the support set. Logits have the scale that the model was pretrained with."""

    prompt: str = prompts.DEFAULT_TEMPLATE

    def __post_init__(self) -> None:
        prompts.check_template(self.prompt)

    def build(self, setting: Setting) -> Method:
        text = prompts.require_text_encoder(setting.backbone, "Zero-shot classification")
        embeddings, scale = prompts.embed_classes(text, setting, self.prompt), text.logit_scale()
        return Method(
            encode=setting.backbone.features,
            predict=lambda frozen, state, task, queries: scale * cosines(queries, task.classes),
            frozen=setting.backbone.load_weights(),
            class_inputs=embeddings,
            cache=True,
        )
