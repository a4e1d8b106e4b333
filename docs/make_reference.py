"""Writes docs/reference.md from the docstrings of the public names: python docs/make_reference.py"""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

MODULES = ("cdfsl_jax", "cdfsl_jax.config", "cdfsl_jax.testing")


def signature(node: ast.FunctionDef) -> str:
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))


def as_markdown(docstring: str) -> str:
    """The indented entries of a section, such as Args, become a list."""
    text = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", docstring, flags=re.MULTILINE)
    return re.sub(r"^(\w+):\n +", r"\1: ", re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE), flags=re.MULTILINE)


def members(kind: type) -> Iterator[str]:
    """Its fields, with those that it inherits, and its documented methods."""
    for owner in (base for base in kind.__mro__ if base.__module__.startswith("cdfsl_jax")):
        for node, after in pairwise([*definition(owner).body, None]):
            if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation):
                default = ast.unparse(node.value or ast.Name(""))
                default = re.sub(r"field\(default_factory=(\w+)\)", r"\1()", default)
                default = re.sub(r"field\(default_factory=lambda: (.*)\)", r"\1", default)
                default = "" if "lambda" in default or "find_recipe" in default else default and f" = {default}"
                note = f": {after.value.value}" if isinstance(after, ast.Expr) else ""
                if not re.search(rf"^    [\w, ]*\b{node.target.id}\b[\w, ]*:", inspect.getdoc(kind), re.MULTILINE):
                    yield f"- `{node.target.id}{default}`{note}"
            elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and ast.get_docstring(node):
                call = "" if "property" in "".join(map(ast.unparse, node.decorator_list)) else f"({signature(node)})"
                yield f"- `.{node.name}{call}`: " + textwrap.indent(as_markdown(ast.get_docstring(node)), "  ").lstrip()


def definition(public: object):
    return ast.parse(inspect.getsource(public)).body[0]


def reference() -> str:
    blocks = [
        "# Reference",
        "Made from the docstrings by `python docs/make_reference.py`. All other names are private.",
    ]
    for module in map(importlib.import_module, MODULES):
        blocks += [f"## {module.__name__}", ", ".join(f"[{name}](#{name.lower()})" for name in module.__all__)]
        for name in module.__all__:
            node = definition(public := getattr(module, name))
            blocks.append(f"### {name}")
            if inspect.isfunction(public):
                blocks += [f"`{name}({signature(node)})`", as_markdown(ast.get_docstring(node))]
            else:  # A class that is its module's one subject leaves the description to the module.
                docstring = ast.get_docstring(node) or inspect.getmodule(public).__doc__.strip()
                blocks += [as_markdown(docstring), "\n".join(members(public))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
