"""The built-in methods, by family, and the names by which configs refer to them."""

from collections.abc import Callable

from cdfsl_jax.adaptation.recipe import Recipe
from cdfsl_jax.core.errors import require_choice
from cdfsl_jax.core.plugins import PLUGIN_EXAMPLE, import_plugin, is_plugin
from cdfsl_jax.methods.fast import Fast
from cdfsl_jax.methods.features.bd_cspn import BdCspn
from cdfsl_jax.methods.features.laplacian_shot import LaplacianShot
from cdfsl_jax.methods.features.linear_probe import LinearProbe
from cdfsl_jax.methods.features.protonet import ProtoNet
from cdfsl_jax.methods.features.pt_map import PtMap
from cdfsl_jax.methods.features.simpleshot import SimpleShot
from cdfsl_jax.methods.features.tim import Tim
from cdfsl_jax.methods.language.gda import Gda
from cdfsl_jax.methods.language.lp_plus_plus import LpPlusPlus
from cdfsl_jax.methods.language.tip_adapter import TipAdapter
from cdfsl_jax.methods.language.transclip import TransClip
from cdfsl_jax.methods.language.zero_shot import ZeroShot
from cdfsl_jax.methods.meta.gnn import Gnn
from cdfsl_jax.methods.meta.learner import MetaLearner
from cdfsl_jax.methods.meta.maml import Maml
from cdfsl_jax.methods.meta.matching_net import MatchingNet
from cdfsl_jax.methods.meta.metaopt_net import MetaOptNet
from cdfsl_jax.methods.meta.relation_net import RelationNet
from cdfsl_jax.methods.meta.tpn import Tpn
from cdfsl_jax.methods.tuning.awcol import Awcol
from cdfsl_jax.methods.tuning.finetune import Finetune
from cdfsl_jax.methods.tuning.full_finetune import FullFinetune

DEFAULT_RECIPE = "finetune"
META_LEARNERS: dict[str, type[MetaLearner]] = {
    kind.name: kind for kind in (MatchingNet, RelationNet, MetaOptNet, Maml, Gnn, Tpn)
}
RECIPES: dict[str, Callable[..., Recipe]] = {
    "awcol": Awcol,
    "bd_cspn": BdCspn,
    "fast": Fast,
    "finetune": Finetune,
    "full_finetune": FullFinetune,
    "gda": Gda,
    "laplacian_shot": LaplacianShot,
    "linear_probe": LinearProbe,
    "lp_plus_plus": LpPlusPlus,
    "protonet": ProtoNet,
    "pt_map": PtMap,
    "simpleshot": SimpleShot,
    "tim": Tim,
    "tip_adapter": TipAdapter,
    "transclip": TransClip,
    "zero_shot": ZeroShot,
    **META_LEARNERS,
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
