"""Accuracy against cost for every method, on the same EuroSAT episodes and at the scale of each one's demo.

    python benchmarks/eurosat_accuracy.py PATH/TO/EuroSAT --plot docs/accuracy_against_cost.png

Needs the torch extra. Takes about an hour on two cores, resumes if stopped, and prints a table of docs/results.md.
"""

import argparse
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import flops
import matplotlib.pyplot as plt
from tir_peer import write_random_clip

import cdfsl_jax as cdfsl
from cdfsl_jax.config import load_config, to_experiment

# A config, the changes to its method, and where the plot's label goes.
METHODS = {
    "Zero-shot": ("zero_shot.py", {}, (8, -3)),
    "Prototypes": ("protonet.py", {}, (8, -3)),
    "LoRA": ("tir.py", {"sink": "none"}, (-32, -3)),
    "LoRA + TIR": ("tir.py", {}, (8, -3)),
    "AWCoL": ("awcol.py", {}, (8, -3)),
    "Fast": ("fast.py", {}, (8, -6)),
    "Fast, transductive": ("fast.py:transductive", {}, (8, 0)),
}


def cost_of_the_paper_recipe(class_names: tuple[str, ...]) -> float:
    """The count depends only on shapes, so a CLIP with random weights serves."""
    names = tuple(name.lower() for name in class_names)
    with tempfile.TemporaryDirectory() as folder:
        write_random_clip(Path(folder), names)
        paper = to_experiment(load_config("configs/tir.py:paper"))
        return flops.of_episode(replace(paper, model=cdfsl.ModelConfig(folder)), names).episode


def draw(rows: dict[str, tuple[float, dict]], paper_cost: float, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for transductive, style in (
        (False, {"fmt": "o", "label": "inductive"}),
        (True, {"fmt": "s", "label": "transductive"}),
    ):
        chosen = [
            (cost / 1e12, r["accuracy"], r["ci95"]) for cost, r in rows.values() if r["transductive"] == transductive
        ]
        axes.errorbar(*zip(*chosen, strict=True), capsize=3, **style)
    for name, (cost, results) in rows.items():
        axes.annotate(
            name, (cost / 1e12, results["accuracy"]), METHODS[name][2], textcoords="offset points", fontsize=9
        )
    axes.axvline(paper_cost / 1e12, color="grey", linestyle="--")
    axes.text(0.9 * paper_cost / 1e12, 60, "the cost of tir.py:paper\n(accuracy not measured)", ha="right", fontsize=9)
    axes.set(xscale="log", xlabel="TFLOP for one 5-way 5-shot episode, with a cold cache", ylim=(20, 100))
    axes.set(ylabel="Accuracy, % (95% interval)", title=f"{results['episodes']} episodes from a sample of EuroSAT")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--workdir", type=Path, default=Path("runs/eurosat_accuracy"))
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    data = cdfsl.DataConfig("eurosat", arguments.root)
    class_names, rows, above = cdfsl.load_dataset(data).class_names, {}, None
    print("| Method | TFLOP | Accuracy | Paired difference from the row above |\n|---|---|---|---|")
    for name, (file, changes, _) in METHODS.items():
        config = load_config(f"configs/{file}")
        config.method.update(changes)
        experiment = replace(to_experiment(config), data=data, episodes=cdfsl.EpisodeConfig(count=arguments.episodes))
        workdir = arguments.workdir / re.sub(r"\W+", "_", name.lower())
        cost, results = flops.of_episode(experiment, class_names).episode, cdfsl.run(experiment, workdir)
        rows[name] = cost, results
        difference = "{:+.1f} ± {:.1f}".format(*cdfsl.paired_difference(workdir, above)) if above else ""
        print(
            f"| {name} | {cost / 1e12:.2f} | {results['accuracy']:.1f} ± {results['ci95']:.1f} | {difference} |",
            flush=True,
        )
        above = workdir
    paper_cost = cost_of_the_paper_recipe(class_names)
    print(
        f"\ntir.py:paper takes {paper_cost / 1e12:.0f} TFLOP, {paper_cost / rows['Fast'][0]:.0f} times as much as Fast."
    )
    if arguments.plot:
        draw(rows, paper_cost, arguments.plot)


if __name__ == "__main__":
    main()
