"""The names by which configs refer to methods."""

from collections.abc import Callable

from cdfsl_jax.errors import require_choice
from cdfsl_jax.methods.awcol import Awcol
from cdfsl_jax.methods.fast import Fast
from cdfsl_jax.methods.finetune import Finetune
from cdfsl_jax.methods.method import Recipe
from cdfsl_jax.methods.protonet import ProtoNet
from cdfsl_jax.methods.zero_shot import ZeroShot
from cdfsl_jax.plugins import PLUGIN_EXAMPLE, import_plugin, is_plugin

RECIPES: dict[str, Callable[..., Recipe]] = {
    "awcol": Awcol,
    "fast": Fast,
    "finetune": Finetune,
    "protonet": ProtoNet,
    "zero_shot": ZeroShot,
}


def find_recipe(name: str) -> Callable[..., Recipe]:
    """A built-in recipe, or the factory that `my_package.module:factory` names."""
    if is_plugin(name):
        return import_plugin("method.name", name)
    require_choice("method.name", name, [*RECIPES, PLUGIN_EXAMPLE])
    return RECIPES[name]


def recipe_name(recipe: Recipe) -> str:
    kind = type(recipe)
    built_in = (name for name, factory in RECIPES.items() if factory is kind)
    return next(built_in, f"{kind.__module__}:{kind.__qualname__}")
