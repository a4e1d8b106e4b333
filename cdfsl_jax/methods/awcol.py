"""Adaptive Weighted Co-Learning (Alchihabi, Heidari and Guo, arXiv 2312.03928).

Two prototypical networks label an episode's queries together, and take turns to learn from those labels.
With p the active model's query probabilities, a step is:

    alpha = max(alpha_min, gamma * alpha)           P = (1 - alpha) * P + alpha * p
    co = softmax((P_first + P_second) / 2)          label = argmax(co), w = max(co)
    loss = CE_w(p, label) + negative_weight / CE_w(p, another class at random)

CE_w is the mean cross-entropy under the weights w.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cdfsl_jax.errors import require, require_choice, require_non_negative
from cdfsl_jax.methods import prompts
from cdfsl_jax.methods.interventions import SinkOptions
from cdfsl_jax.methods.learners import Learner, LearnerConfig, make_learner
from cdfsl_jax.methods.method import MAX_STEPS, Method, Setting, Task
from cdfsl_jax.methods.towers import AdaptedText
from cdfsl_jax.models.backbone import TextEncoder
from cdfsl_jax.models.protonet import prototype_logits

ROLES = ("first", "second")


@dataclass(frozen=True)
class Awcol(SinkOptions):
    """`first` is how the experiment's `model` learns, and `second` how its `partner` does."""

    steps: int = 100
    """Of both models together."""
    turn: int = 5
    """How many steps a model takes before the other one's turn."""
    co_learning: bool = True
    alternate: bool = True
    moving_average: bool = True
    adaptive_weight: bool = True
    negative_term: bool = True
    alpha: float = 0.5
    alpha_min: float = 0.1
    gamma: float = 0.99
    negative_weight: float = 0.01
    support_weight: float = 0.0
    """Of the cross-entropy of the support images against the prototypes, which the paper does not have."""
    batch_norm: str = "batch"
    """`batch` takes the statistics of support and queries together; `source` keeps those of pre-training."""
    normalize: bool = False
    logit_scale: float = 1.0
    first: LearnerConfig = field(default_factory=LearnerConfig)
    second: LearnerConfig = field(default_factory=LearnerConfig)
    prompt: str = prompts.DEFAULT_TEMPLATE
    """Only a sink intervention reads the class names."""

    def __post_init__(self) -> None:
        require(0 <= self.steps <= MAX_STEPS, f"method.steps must be from 0 to {MAX_STEPS}.")
        require(1 <= self.turn <= MAX_STEPS, f"method.turn must be from 1 to {MAX_STEPS}.")
        for key in ("alpha", "alpha_min", "gamma"):
            require(0 <= getattr(self, key) <= 1, f"method.{key} must be from 0 to 1.")
        require_non_negative(self, "method", "negative_weight", "support_weight")
        require(0 < self.logit_scale < math.inf, "method.logit_scale must be above 0.")
        require_choice("method.batch_norm", self.batch_norm, ("batch", "source"))
        prompts.check_template(self.prompt)
        for role in ROLES:
            getattr(self, role).check(f"method.{role}")

    def build(self, setting: Setting) -> Method:
        return self.build_pair(setting).as_method()

    def build_pair(self, setting: Setting) -> "Pair":
        backbones = setting.backbone, setting.require_partner("AWCoL")
        learners, text_encoders = [], []
        for role, backbone in zip(ROLES, backbones, strict=True):
            config = getattr(self, role)
            config.check_fits(f"method.{role}", backbone)
            sink, user = self.make_sink(config.sink, backbone, setting.way), f"method.{role}.sink={config.sink}"
            text_encoders.append(prompts.require_text_encoder(backbone, user) if sink and sink.reads_text else None)
            options: dict[str, Any] = {"batch_statistics": self.batch_norm == "batch", "microbatch": setting.microbatch}
            learners.append(make_learner(backbone, config, sink=sink, **options))
        texts = [text and self._class_texts(text, setting) for text in text_encoders]
        return Pair(self, setting, tuple(learners), [backbone.load_weights() for backbone in backbones], texts)

    def _class_texts(self, text: TextEncoder, setting: Setting) -> Any:
        tokenized = prompts.tokenize_classes(text, setting, self.prompt)
        return AdaptedText(text.module, None, None).encode(text, tokenized)[1]


class Member(NamedTuple):
    """One model's share of an episode's state."""

    learned: Any
    optimizer: optax.OptState
    average: jax.Array
    """P, the moving average of its query probabilities."""
    alpha: jax.Array
    frozen: jax.Array
    """The query probabilities of the pretrained model, which only the controls read."""


State = tuple[Member, ...]


@dataclass(frozen=True, eq=False)
class Pair:
    """The functions of `Awcol` for one episode. Weights, images and class texts are sequences of two, by model."""

    recipe: Awcol
    setting: Setting
    learners: tuple[Learner, ...]
    weights: Any
    texts: Any

    def as_method(self) -> Method:
        recipe = self.recipe
        turns = [(0,), (1,)] if recipe.alternate else [(0, 1)]
        # The active model is fixed in each compiled step, because convolutions are slow inside a `cond`.
        steps = [step for active in turns for step in [partial(self.step, active)] * recipe.turn]
        return Method(
            encode=self.encode,
            init=self.init,
            step=tuple(steps),
            predict=lambda frozen, state, task, queries: mean_average(state),
            predict_unseen=self.predict_unseen if recipe.batch_norm == "source" else None,
            controls=lambda frozen, state, task, queries: controls(state),
            watch=mean_average,
            steps=recipe.steps,
            frozen=self.weights,
            class_inputs=self.texts,
            image_sizes=(self.setting.backbone.image_size, self.setting.require_partner("AWCoL").image_size),
            transductive=True,
            cache=bool(recipe.first.last_blocks and recipe.second.last_blocks),
        )

    def encode(self, frozen: Any, images: tuple[jax.Array, ...]) -> list[jax.Array]:
        return [learner.encode(frozen[model], images[model]) for model, learner in enumerate(self.learners)]

    def init(self, frozen: Any, task: Task, key: jax.Array) -> State:
        def member(model: int, learner: Learner) -> Member:
            learned = learner.init(
                frozen[model], task.support[model], task.classes[model], jax.random.fold_in(key, model)
            )
            _, first = self._logits(frozen, task, model, learned)
            _, pretrained = self._classify(learner.frozen_features(frozen[model], _all_images(task, model)), task)
            optimizer, alpha = self._optimizer(model).init(learned), jnp.float32(self.recipe.alpha)
            return Member(learned, optimizer, jax.nn.softmax(first), alpha, jax.nn.softmax(pretrained))

        return tuple(member(model, learner) for model, learner in enumerate(self.learners))

    def step(self, active: tuple[int, ...], frozen: Any, state: State, task: Task, key: jax.Array) -> tuple[State, Any]:
        shifts = jax.random.randint(key, (len(ROLES), len(state[0].average)), 1, self.setting.way)
        return self.update(active, frozen, state, task, shifts)

    def update(self, active: tuple[int, ...], frozen: Any, state: State, task: Task, shifts: Any) -> tuple[State, Any]:
        """A query's negative label is its pseudo-label plus its entry of `shifts` [model, query], modulo `way`."""
        (loss, state), gradients = jax.value_and_grad(self.loss, has_aux=True)(
            {model: state[model].learned for model in active}, frozen, state, task, shifts
        )
        members = list(state)
        for model, gradient in gradients.items():
            updates, optimizer = self._optimizer(model).update(gradient, state[model].optimizer)
            learned = optax.apply_updates(state[model].learned, updates)
            members[model] = state[model]._replace(learned=learned, optimizer=optimizer)
        return tuple(members), loss

    def loss(self, learned: dict[int, Any], frozen: Any, state: State, task: Task, shifts: Any) -> tuple[Any, State]:
        """The sum over the models in `learned`, and the state with their moving averages brought up to date."""
        recipe = self.recipe
        logits = {model: self._logits(frozen, task, model, arrays) for model, arrays in learned.items()}
        state = tuple(self._averaged(m, logits[model][1]) if model in logits else m for model, m in enumerate(state))
        total = jnp.zeros(())
        for model, (support, queries) in logits.items():
            teacher = jax.nn.softmax(mean_average(state) if recipe.co_learning else state[model].average)
            labels, weights = teacher.argmax(axis=1), teacher.max(axis=1) if recipe.adaptive_weight else None
            total += _cross_entropy(queries, labels, weights)
            if recipe.negative_term:
                negatives = (labels + shifts[model]) % self.setting.way
                total += recipe.negative_weight / _cross_entropy(queries, negatives, weights)
            if recipe.support_weight:
                total += recipe.support_weight * _cross_entropy(support, task.labels, None)
        return total, state

    def predict_unseen(self, frozen: Any, state: State, task: Task, images: Any) -> jax.Array:
        """New images have no moving average, so each model's present probabilities stand in for it."""
        task = task._replace(queries=images)
        first, second = (self._logits(frozen, task, model, member.learned)[1] for model, member in enumerate(state))
        return jnp.logaddexp(jax.nn.log_softmax(first), jax.nn.log_softmax(second))

    def _averaged(self, member: Member, logits: jax.Array) -> Member:
        alpha = jnp.maximum(self.recipe.alpha_min, self.recipe.gamma * member.alpha)
        share = alpha if self.recipe.moving_average else 1
        average = (1 - share) * member.average + share * jax.nn.softmax(jax.lax.stop_gradient(logits))
        return member._replace(average=average, alpha=alpha)

    def _logits(self, frozen: Any, task: Task, model: int, learned: Any) -> list[jax.Array]:
        features = self.learners[model].features(frozen[model], learned, _all_images(task, model), task.classes[model])
        return self._classify(features, task)

    def _classify(self, features: jax.Array, task: Task) -> list[jax.Array]:
        """The logits of the support images and of the queries."""
        recipe, count = self.recipe, len(task.labels)
        logits = prototype_logits(
            features[:count],
            task.labels,
            features,
            self.setting.way,
            normalize=recipe.normalize,
            scale=recipe.logit_scale,
        )
        return jnp.split(logits, [count])

    def _optimizer(self, model: int) -> optax.GradientTransformation:
        return optax.adam(getattr(self.recipe, ROLES[model]).learning_rate)


def mean_average(state: State) -> jax.Array:
    """Probabilities, used as logits: their softmax is the co-prediction."""
    return (state[0].average + state[1].average) / 2


def controls(state: State) -> dict[str, jax.Array]:
    first, second = state
    return {
        "frozen_ensemble": (first.frozen + second.frozen) / 2,
        "first_frozen": first.frozen,
        "second_frozen": second.frozen,
        "first_adapted": first.average,
        "second_adapted": second.average,
    }


def _all_images(task: Task, model: int) -> jax.Array:
    return jnp.concatenate([task.support[model], task.queries[model]])


def _cross_entropy(logits: jax.Array, labels: jax.Array, weights: jax.Array | None) -> jax.Array:
    return jnp.average(optax.softmax_cross_entropy_with_integer_labels(logits, labels), weights=weights)
