"""Imports run one way."""

import ast
import re

import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.methods import RECIPES
from tests.helpers import REPOSITORY

PACKAGE = REPOSITORY / "cdfsl_jax"
LAYERS = ["core", "data models", "adaptation", "methods", "engine", "training testing", "analysis"]
LAYERS += ["classifier", "launching config", "cli", "main"]
RANKS = {part: rank for rank, layer in enumerate(LAYERS) for part in layer.split()}
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imports_of(path):
    """The full name of everything that it imports, at any depth."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def own_imports(path):
    """With each public name under the module that defines it."""
    for name in imports_of(path):
        package, _, rest = name.partition(".")
        if package == "cdfsl_jax":
            yield getattr(cdfsl, rest).__module__ if rest in cdfsl.__all__ else name


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_a_part_imports_only_those_below_it():
    pairs = {(part_of(path), name.split(".")[1]) for path in FILES for name in own_imports(path)}
    assert ("engine", "core") in pairs
    assert not [(user, used) for user, used in pairs if user != used and RANKS[used] >= RANKS[user]]


def test_only_the_registry_imports_a_method():
    modules = [recipe.__module__ for recipe in RECIPES.values()]
    for path in set(FILES) - {PACKAGE / "methods/__init__.py"}:
        if RANKS[part_of(path)] <= RANKS["training"]:
            own = ".".join(path.relative_to(REPOSITORY).with_suffix("").parts)
            used = {module for module in modules for name in own_imports(path) if f"{name}.".startswith(f"{module}.")}
            assert all(own.startswith(module) for module in used), path


def test_only_the_command_line_uses_absl_and_ml_collections():
    users = {part_of(path) for path in FILES for name in imports_of(path) if re.match("absl|ml_collections", name)}
    assert users == {"cli", "config"}


@pytest.mark.parametrize("file", ["methods/features/tim.py", "methods/language/tip_adapter.py"])
def test_a_new_method_is_one_page_of_public_names(file):
    ours = {name.removeprefix("cdfsl_jax.") for name in imports_of(PACKAGE / file) if name.startswith("cdfsl_jax")}
    assert ours <= set(cdfsl.__all__)
    assert len((PACKAGE / file).read_text().splitlines()) < 80
