"""Describes the public names, their signatures and the shipped configs.

What may grow at its end is keyed by its position, so that a comparison of subsets also compares prefixes.
"""

import dataclasses
import inspect
import runpy
from pathlib import Path

import cdfsl_jax as cdfsl
from cdfsl_jax import config

PRESETS = {
    "awcol": ["demo", "paper"],
    "fast": ["inductive", "transductive"],
    "pretrain": ["paper", "small"],
    "protonet": ["demo", "paper", "resnet10"],
    "tir": ["demo", "paper", "paper_1shot"],
    "zero_shot": ["demo", "paper"],
}
METHODS = ("fit", "predict", "predict_proba", "predict_each", "save", "load")


def signatures():
    named = {f"{one.__name__}.{name}": getattr(one, name) for one in (cdfsl, config) for name in one.__all__}
    named |= {f"Classifier.{name}": getattr(cdfsl.Classifier, name) for name in METHODS}
    return {name: _signature(value) for name, value in named.items()}


def _signature(function):
    if function is cdfsl.InputError:
        return issubclass(function, ValueError)
    parameters = inspect.signature(function).parameters.values()
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    defaults |= {one.name: one.default_factory() for one in fields if callable(one.default_factory)}
    return {
        "positional": dict(enumerate(one.name for one in parameters if one.kind < one.KEYWORD_ONLY)),
        "required": [one.name for one in parameters if one.name not in defaults and one.kind != one.VAR_KEYWORD],
        "defaults": {name: _plain(value) for name, value in defaults.items()},
        "fields": dict(enumerate(one.name for one in fields if not one.kw_only)),
        "keyword fields": dict(enumerate(one.name for one in fields if one.kw_only)),
        "tuple fields": dict(enumerate(getattr(function, "_fields", ()))),
    }


def _plain(value):
    if dataclasses.is_dataclass(value):
        return dataclasses.asdict(value)
    return "a function" if callable(value) else value


def configs():
    package = Path(cdfsl.__file__).parent
    folder = next(path for path in (package / "configs", package.parent / "configs") if (path / "tir.py").exists())
    found = {"pretraining_defaults": config.pretraining_defaults().to_dict()}
    for method in ("awcol", "fast", "finetune", "protonet", "zero_shot"):
        found[f"defaults of {method}"] = [config.defaults(method, demo=demo).to_dict() for demo in (False, True)]
    for name, presets in PRESETS.items():
        get_config = runpy.run_path(str(folder / f"{name}.py"))["get_config"]
        found[name] = get_config().to_dict()
        found |= {f"{name}:{preset}": get_config(preset).to_dict() for preset in presets}
    return found | {path.name: _plain(runpy.run_path(str(path))["get_sweep"]()) for path in folder.glob("sweeps/*.py")}
