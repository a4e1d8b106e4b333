"""usage: cdfsl predict DIR IMAGE_OR_FOLDER... --out=FILE.csv [--model=FOLDER] [--partner=FOLDER] [--trust_plugins]

Applies the classifier in DIR. The columns are path, label, and a probability for each class.

  --model, --partner  where the classifier's backbones are, if they have moved
  --trust_plugins     allow a classifier that names code of its own

Images that cannot be read are named and left out; the status is then 1.
"""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cdfsl_jax.classifier.images import find_images
from cdfsl_jax.classifier.storage import open_classifier
from cdfsl_jax.cli.arguments import read_arguments
from cdfsl_jax.core.errors import InputError, abridge, counted, require
from cdfsl_jax.core.files import FORMULA_STARTS, as_text
from cdfsl_jax.engine.batches import progress_bar

_COLUMNS = ("path", "label")


def run(argv: Sequence[str]) -> None:
    values, arguments, _ = read_arguments(__doc__, argv, out="", model="", partner="", trust_plugins=False)
    example = "cdfsl predict classifier photos --out=labels.csv"
    require(len(arguments) >= 2 and values.out, f"Give a classifier, images and --out, as in: {example}")
    (folder, *sources), out = arguments, Path(values.out).expanduser()
    require(
        out.suffix.lower() == ".csv" and out.parent.is_dir() and not out.is_dir(),
        f"--out cannot be {out}. Name a .csv file in a folder that exists.",
    )
    total = len(images := list(map(str, find_images(*sources))))
    require(total, f"There are no images in {abridge(sources)}. Check the path.")
    model, arrays, classes = open_classifier(Path(folder), values.model, values.partner, values.trust_plugins)

    def readable() -> Iterator[tuple[Any, np.ndarray]]:
        with progress_bar(counted(total, "image", "images"), total, 0, visible=True) as bar:
            for image, row in model.probabilities(arrays, images):
                if isinstance(row, InputError):
                    bar.write(str(row), file=sys.stderr)
                else:
                    yield image, row
                bar.update()

    written = write_predictions(out, classes.tolist(), readable())
    print(f"Wrote {counted(written, 'prediction', 'predictions')} to {out}.")
    require(written >= total, f"{counted(total - written, 'image', 'images')} could not be read; see above.")


def write_predictions(path: Path, classes: Sequence[Any], rows: Iterable[tuple[Any, np.ndarray]]) -> int:
    """Returns the number of rows. They collect in `FILE.partial`, which takes the file's place once it is complete."""
    names, draft, count = [str(label) for label in classes], path.with_name(f"{path.name}.partial"), 0
    # A file name need not be valid text.
    with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*_COLUMNS, *(as_text(f"{name} (class)" if name in _COLUMNS else name) for name in names)])
        for image, probabilities in rows:
            image = f"./{image}" if str(image).startswith(FORMULA_STARTS) else str(image)
            writer.writerow(
                [image, as_text(names[probabilities.argmax()]), *probabilities.astype(float).round(6).tolist()]
            )
            count += 1
    draft.replace(path)
    return count
