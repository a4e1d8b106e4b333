"""usage: cdfsl predict DIR IMAGE_OR_FOLDER... --out=FILE.csv [--model=FOLDER] [--partner=FOLDER] [--trust_plugins]

Applies the classifier in DIR. The columns are path, label, and a probability for each class.

  --model, --partner  where the classifier's backbones are, if they have moved
  --trust_plugins     allow a classifier that names code of its own

Images that cannot be read are named and left out; the status is then 1.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from cdfsl_jax import command_line
from cdfsl_jax.classifier.images import find_images
from cdfsl_jax.classifier.opening import open_classifier
from cdfsl_jax.classifier.table import write_predictions
from cdfsl_jax.engine.progress import progress_bar
from cdfsl_jax.errors import InputError, abridge, counted, require


def run(argv: Sequence[str]) -> None:
    values = command_line.new_flags()
    for name in ("out", "model", "partner"):
        flags.DEFINE_string(name, "", "", flag_values=values)
    flags.DEFINE_bool("trust_plugins", False, "", flag_values=values)
    arguments = command_line.parse_flags(values, argv)
    if values.help:
        print(__doc__)
        return
    example = "cdfsl predict classifier photos --out=labels.csv"
    require(len(arguments) >= 2 and values.out, f"Give a classifier, images and --out, as in: {example}")
    (folder, *sources), out = arguments, Path(values.out).expanduser()
    require(
        out.suffix.lower() == ".csv" and out.parent.is_dir() and not out.is_dir(),
        f"--out cannot be {out}. Name a .csv file in a folder that exists.",
    )
    total = sum(1 for _ in find_images(*sources))
    require(total, f"There are no images in {abridge(sources)}. Check the path.")
    model, arrays, classes, _ = open_classifier(
        Path(folder).expanduser(), values.model, values.partner, values.trust_plugins
    )

    def readable() -> Iterator[tuple[Any, np.ndarray]]:
        with progress_bar(counted(total, "image", "images"), total, 0, visible=True) as bar:
            for image, row in model.probabilities(arrays, find_images(*sources)):
                if isinstance(row, InputError):
                    bar.write(str(row), file=sys.stderr)
                else:
                    yield image, row
                bar.update()

    written = write_predictions(out, classes.tolist(), readable())
    print(f"Wrote {counted(written, 'prediction', 'predictions')} to {out}.")
    require(written >= total, f"{counted(total - written, 'image', 'images')} could not be read; see above.")
