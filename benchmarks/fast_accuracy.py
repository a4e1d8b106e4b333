"""The fast recipe beside its version 1, on the same episodes of the seven sample domains.

    python benchmarks/fast_accuracy.py TABLE DATA

TABLE is gains, ablations, ways or best. Images are encoded once, into the feature cache: half a second each.
"""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from samples import DOMAINS, Encoded, episodes_of, load, measure

import cdfsl_jax as cdfsl
from cdfsl_jax.engine.results import paired_interval

FAST, FIRST, AVERAGED = cdfsl.Fast.recommended(), cdfsl.Fast(), 5


def row(*cells) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def change(ours: list, theirs: list) -> list[str]:
    """For each domain, and in the mean of the first five. Episode i of each counts as one draw of that mean."""
    differences = np.subtract([scores for scores, _ in ours], [scores for scores, _ in theirs])
    mean = "{:+.2f} ± {:.2f}".format(*paired_interval(differences[:AVERAGED].mean(axis=0)))
    return [*(f"{one:+.1f}" for one in differences.mean(axis=1)), mean]


def tables_of(data: Path, preset: str, limit: int | None = None) -> list:
    return [Encoded.of(load(data, name, limit), preset).table() for name in DOMAINS]


def gains(data: Path) -> None:
    recipes = {"Version 1": (FIRST, tables_of(data, "version_1")), "Fast": (FAST, tables_of(data, "inductive"))}
    for shot, balance in itertools.product((5, 1), (0.0, 2.0)):
        drawn, alone = [episodes_of(load(data, d), count=300, shot=shot, dirichlet=balance) for d in DOMAINS], {}
        for name, (recipe, tables) in recipes.items():
            alone[name], together = (
                [measure(one, *pair) for pair in zip(tables, drawn, strict=True)]
                for one in (recipe, replace(recipe, transductive=True))
            )
            title = f"{shot}-shot, Dirichlet {balance:g}", name
            row(*title, "accuracy", *(f"{scores.mean():.1f}" for scores, _ in alone[name]))
            row(*title, "gain from the queries", *change(together, alone[name]))
            row(*title, "ECE", *(f"{a[1]:.0f}, {b[1]:.0f}" for a, b in zip(alone[name], together, strict=True)))
        row(title[0], "Fast", "over version 1", *change(alone["Fast"], alone["Version 1"]))


def ablations(data: Path) -> None:
    encoded, names = [Encoded.of(load(data, name)) for name in DOMAINS[:AVERAGED]], FAST.descriptors.split(",")
    drawn = [[episodes_of(one.dataset, count=300, shot=shot) for one in encoded] for shot in (5, 1)]

    def scores(recipe: cdfsl.Fast) -> list:
        tables = [one.table(recipe) for one in encoded]
        return [[measure(recipe, *pair) for pair in zip(tables, own, strict=True)] for own in drawn]

    whole, recipes = scores(FAST), {"the class names": replace(FAST, text_weight=0.0)}
    for gone in ("centre", "outliers", "covariance", "partner"):
        recipes[gone] = replace(FAST, descriptors=",".join(name for name in names if gone not in name))
    for name, recipe in recipes.items():
        row(name, *(change(*pair)[-1] for pair in zip(scores(recipe), whole, strict=True)))


def ways(data: Path) -> None:
    """On miniImageNet's photos, which no constant was fitted on. For 100 classes, the other domains' join them."""
    parts = [Encoded.of(load(data, name, 8)) for name in ("Photos", *DOMAINS)]
    photos, whole = parts[0], Encoded.joined(parts)
    for (way, source), shot in itertools.product(((2, photos), (20, photos), (100, whole)), (5, 1)):
        drawn = episodes_of(source.dataset, count=max(1000 // way, 20), way=way, shot=shot, query=8 - shot)
        recipes = [replace(FAST, transductive=form, version=version) for version in (1, 2) for form in (False, True)]
        table = source.table()
        row(
            way, shot, *(f"{s.mean():.1f}, {error:.0f}" for s, error in (measure(one, table, drawn) for one in recipes))
        )


def best(data: Path) -> None:
    """On 15 images a class, with five queries."""
    first, usual, costly = (tables_of(data, preset, 15) for preset in ("version_1", "inductive", "best"))
    for shot in (5, 1):
        drawn = [episodes_of(load(data, name, 15), count=1000, shot=shot, query=5) for name in DOMAINS]
        base, *others = (
            [measure(recipe, *pair) for pair in zip(tables, drawn, strict=True)]
            for recipe, tables in ((FIRST, first), (FAST, usual), (FAST, costly))
        )
        for name, results in zip(("Fast", "best"), others, strict=True):
            row(shot, name, *change(results, base))


if __name__ == "__main__":
    row("", *DOMAINS)
    {"gains": gains, "ablations": ablations, "ways": ways, "best": best}[sys.argv[1]](Path(sys.argv[2]))
