"""Zero-shot, frozen prototypes, LoRA and LoRA + TIR on the same EuroSAT episodes, at the demo's scale.

    python benchmarks/eurosat_accuracy.py PATH/TO/EuroSAT

Takes about half an hour on two cores, resumes if stopped, and prints the tables of docs/results.md.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

import cdfsl_jax as cdfsl
from cdfsl_jax.config import load_config, to_experiment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--workdir", type=Path, default=Path("runs/eurosat_accuracy"))
    arguments = parser.parse_args()

    demo = replace(
        to_experiment(load_config("configs/tir.py")),
        data=cdfsl.DataConfig("eurosat", arguments.root),
        episodes=cdfsl.EpisodeConfig(count=arguments.episodes),
    )
    recipes = {
        "zero_shot": cdfsl.ZeroShot(),
        "prototypes": cdfsl.ProtoNet(),
        "lora": replace(demo.method, sink="none"),
        "lora_tir": demo.method,
    }
    print("| Method | Accuracy |\n|---|---|")
    for name, recipe in recipes.items():
        results = cdfsl.run(replace(demo, method=recipe), arguments.workdir / name)
        print(f"| {name} | {results['accuracy']:.2f} ± {results['ci95']:.2f} |", flush=True)
    print("\n| Paired difference | Points |\n|---|---|")
    for baseline, name in itertools.combinations(recipes, 2):
        difference = cdfsl.paired_difference(arguments.workdir / name, arguments.workdir / baseline)
        print(f"| {name} - {baseline} | {difference.mean:+.2f} ± {difference.ci95:.2f} |")


if __name__ == "__main__":
    main()
