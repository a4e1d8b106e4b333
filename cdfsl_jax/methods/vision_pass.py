"""Takes tokens through a ViT's blocks with LoRA, visual prompts and a sink intervention, any of which may be absent."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from cdfsl_jax.methods.maple import with_deep_prompts
from cdfsl_jax.methods.microbatch import map_chunks
from cdfsl_jax.methods.sink import ClassTexts, Hooks, ImageBatch, Sink
from cdfsl_jax.models.lora import Lora
from cdfsl_jax.models.transformer import BlocksOutput
from cdfsl_jax.models.vit import VisionTransformer


@dataclass(frozen=True)
class VisionPass:
    """Made anew inside each traced function, from that moment's arrays."""

    vit: VisionTransformer
    variables: Any
    start: int
    """The block whose input the tokens are."""
    lora: Lora | None = None
    sink: Sink | None = None
    sink_state: Any = None
    texts: ClassTexts | None = None
    prompts: jax.Array | None = None
    """MaPLe's, [depth, k, d]."""

    def start_sink(self, support: jax.Array, key: jax.Array, microbatch: int) -> dict[str, Any]:
        """The intervention's first state under the name `sink`, if it has one."""
        sink = self.sink
        if not (sink and sink.init):
            return {}
        measure = sink.measure or (lambda batch: None)
        return {"sink": sink.init(map_chunks(lambda tokens: measure(self._batch(tokens)), support, microbatch), key)}

    def embeddings(self, tokens: jax.Array, dropout_keys: jax.Array | None = None) -> jax.Array:
        vit, last = self.vit.bind(self.variables), self.vit.spec.depth - 1
        if self._last_hooked_block >= last or vit.pooling != "class_token":
            return vit.pool(self.run(tokens, dropout_keys=dropout_keys).tokens)
        if self.start < last:
            tokens = self.run(tokens, stop=last, dropout_keys=dropout_keys).tokens
        return vit.finish(tokens, start=last, lora=self.lora, dropout_keys=dropout_keys)

    def run(self, tokens: jax.Array, **block_options: Any) -> BlocksOutput:
        vit = self.vit.bind(self.variables)
        if self.sink and self.sink.extra_tokens:
            tokens = vit.append(tokens, self.sink.extra_tokens(self._state))
        if self.prompts is not None:
            tokens = vit.append(tokens, self.prompts[0])
        return self._run_with(self.sink.prepare(self._batch(tokens)) if self.sink else Hooks(), tokens, **block_options)

    @property
    def _last_hooked_block(self) -> int:
        by_sink = -1 if not self.sink else self.vit.spec.depth if self.sink.last_block is None else self.sink.last_block
        return max(by_sink, -1 if self.prompts is None else len(self.prompts) - 1)

    @property
    def _state(self) -> Any:
        return self.sink_state if self.sink and self.sink.learning_rate else jax.lax.stop_gradient(self.sink_state)

    def _batch(self, tokens: jax.Array) -> ImageBatch:
        variables, prompts, detached = jax.lax.stop_gradient((self.variables, self.prompts, tokens))
        project: Callable[..., Any] = partial(self.vit.apply, variables, method="project_tokens")
        preview = partial(replace(self, variables=variables, prompts=prompts)._run_with, tokens=detached)
        return ImageBatch(tokens, self.texts, self._state, project, preview)

    def _run_with(self, hooks: Hooks, tokens: jax.Array, **block_options: Any) -> BlocksOutput:
        attention = hooks.attention
        if self.prompts is not None:
            attention = with_deep_prompts(attention, self.prompts, slice(tokens.shape[1] - self.prompts.shape[1], None))
        options = {"attention_fn": attention, "carry": hooks.carry, "neuron_fn": hooks.neurons, **block_options}
        return self.vit.bind(self.variables).run_blocks(tokens, start=self.start, lora=self.lora, **options)
