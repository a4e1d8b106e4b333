"""The one-screen summary of a run."""

from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.protocol import PAPER


def format_summary(experiment: Experiment, results: dict[str, Any], workdir: Path) -> str:
    episodes, data, timings = experiment.episodes, results["data"], results["timings"]
    method = experiment.to_dict()["method"]
    parts = [method["name"], *(f"{key} {method[key]}" for key in ("adapters", "sink", "steps") if key in method)]
    devices = ", ".join(f"{count} x {kind}" for kind, count in Counter(results["devices"]).items())
    done = results["episodes"] if results["complete"] else f"INCOMPLETE: {results['episodes']} of {episodes.count}"
    balance = " on average" if episodes.dirichlet else ""
    rows = {
        "Method": "; ".join([*parts, "transductive" if results["transductive"] else "inductive"]),
        "Model": f"{experiment.model.name} at {results['image_size']} px, {results['dtype']} on {devices}",
        "Data": f"{experiment.data.name}: {data['classes']} classes, {data['images']:,} images",
        "Episodes": f"{done} ({episodes.way}-way {episodes.shot}-shot, {episodes.query} queries a class{balance})",
        "Accuracy": format_accuracy(results["accuracy"], results["ci95"]),
        "At step 0": results["steps"] and format_accuracy(results["accuracy_step0"], results["ci95_step0"]),
        "Time": f"{timings['seconds_per_episode']:.2f} s an episode; "
        f"this command took {tqdm.format_interval(timings['last_command_seconds'])}",
        "Results": workdir / "results.json",
    }
    return "\n".join([*_protocol_lines(results), "", *(f"{name:<10} {text}" for name, text in rows.items() if text)])


def format_accuracy(accuracy: float | None, ci95: float | None) -> str:
    if accuracy is None:
        return "none yet"
    return f"{accuracy:.2f}% " + ("(one episode has no interval)" if ci95 is None else f"+- {ci95:.2f} (95% interval)")


def _protocol_lines(results: dict[str, Any]) -> list[str]:
    differences = results["protocol_differences"]
    if not differences:
        return [f"This run follows the {PAPER} paper's protocol."]
    width = max(len(difference["key"]) for difference in differences)
    return [
        f"This run is not a reproduction. It differs from the {PAPER} paper's protocol in:",
        *(
            f"  {d['key']:<{width}}  {d['run']}  (paper: {d['paper'] if d['paper'] != '' else 'none'})"
            for d in differences
        ),
    ]
