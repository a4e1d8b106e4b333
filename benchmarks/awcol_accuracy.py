"""AWCoL beside its controls, for the tables of docs/results.md. DATA holds miniImageNet, EuroSAT and CropDiseases.

    python benchmarks/awcol_accuracy.py search DATA       # the demo's pair under several settings, on source-like data
    python benchmarks/awcol_accuracy.py targets DATA      # the demo's settings on the two targets
    python benchmarks/awcol_accuracy.py ingredients DATA  # the same with one ingredient changed at a time
    python benchmarks/awcol_accuracy.py resnet10 DATA     # the models of configs/pretrain.py:small

Each takes 10 to 25 minutes on one core, and resumes if stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import cdfsl_jax as cdfsl
from cdfsl_jax.config import load_config, to_experiment
from cdfsl_jax.engine.experiment import default_workdir


def rates(first: float, second: float, **others) -> dict:
    return {"first.learning_rate": first, "second.learning_rate": second, "logit_scale": 10.0, "turn": 5, **others}


SEARCH = {
    "1e-4, 1e-3": rates(1e-4, 1e-3),
    "2e-5, 1e-3": rates(2e-5, 1e-3),
    "1e-4, 4e-3": rates(1e-4, 4e-3),
    "4e-4, 4e-3": rates(4e-4, 4e-3),
    "1e-4, 4e-3, scale 3": rates(1e-4, 4e-3, logit_scale=3.0),
    "1e-4, 1e-3, scale 3": rates(1e-4, 1e-3, logit_scale=3.0),
    "1e-4, 4e-3, scale 5": rates(1e-4, 4e-3, logit_scale=5.0),
    "1e-4, 1e-3, scale 5": rates(1e-4, 1e-3, logit_scale=5.0),
    "1e-4, 4e-3, turns of 1": rates(1e-4, 4e-3, turn=1),
    "2e-3, 1e-3": rates(2e-3, 1e-3),
    "2e-3, 1e-3, scale 5": rates(2e-3, 1e-3, logit_scale=5.0),
    "1e-4, 4e-3, scale 3, support loss": rates(1e-4, 4e-3, logit_scale=3.0, support_weight=1.0),
}
INGREDIENTS = {
    "AWCoL": {},
    "No co-learning": {"co_learning": False},
    "No alternation": {"alternate": False, "steps": 10},
    "No moving average": {"moving_average": False},
    "No adaptive weight": {"adaptive_weight": False},
    "No negative term": {"negative_term": False},
    "Batch statistics": {"batch_norm": "batch"},
    "Plain squared distances": {"normalize": False, "logit_scale": 1.0},
    "Support loss": {"support_weight": 1.0},
}
RESNET10 = {"AWCoL": {"steps": 20}, "No co-learning": {"steps": 20, "co_learning": False}}
# Each table's rows, and its number of episodes.
TABLES = {
    "search": (SEARCH, 10),
    "targets": ({"AWCoL": {}}, 40),
    "ingredients": (INGREDIENTS, 10),
    "resnet10": (RESNET10, 5),
}
CONTROLS = ("first_frozen", "second_frozen", "frozen_ensemble", "first_adapted", "second_adapted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--pretrained", type=Path, default=Path("runs/pretrain"))
    parser.add_argument("--workdir", type=Path, default=Path("runs/awcol_accuracy"))
    arguments = parser.parse_args()

    data_sets = {
        "miniImageNet, validation": cdfsl.DataConfig("miniimagenet", arguments.data / "miniImageNet", split="val"),
        "digits": cdfsl.DataConfig("digits"),
    }
    if arguments.table != "search":
        data_sets = {
            name: cdfsl.DataConfig(name.lower(), arguments.data / name) for name in ("EuroSAT", "CropDiseases")
        }
    rows, episodes = TABLES[arguments.table]

    print(
        "| Row | Data | Accuracy | Gain over the frozen ensemble | Against the first row |",
        *(f"{c} |" for c in CONTROLS),
    )
    first_row = {}
    for row, changes in rows.items():
        for name, data in data_sets.items():
            config = load_config("configs/awcol.py")
            if arguments.table == "resnet10":
                config = load_config("configs/awcol.py:paper")
                config.model.name, config.partner.name = (str(arguments.pretrained / f"model_{i}") for i in (0, 1))
            config.method.update_from_flattened_dict(changes)
            config.episodes.count = arguments.episodes or episodes
            experiment = replace(to_experiment(config), data=replace(data, view=config.data.view))
            workdir = arguments.workdir / default_workdir(experiment).name
            results = cdfsl.run(experiment, workdir, progress=False)
            difference = cdfsl.paired_difference(workdir, first_row.setdefault(name, workdir))
            ensemble = results["controls"]["frozen_ensemble"]
            cells = [
                f"{results['accuracy']:.1f} ± {results['ci95']:.1f}",
                f"{ensemble['gain']:+.1f} ± {ensemble['gain_ci95']:.1f}",
                f"{difference.mean:+.1f} ± {difference.ci95:.1f}",
                *(f"{results['controls'][control]['accuracy']:.1f}" for control in CONTROLS),
            ]
            print("|", " | ".join([row, name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
