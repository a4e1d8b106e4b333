"""usage: cdfsl add DIR FOLDER_OR_TABLE [--descriptions=FILE.csv]

Gives the classifier in DIR further examples, also of new classes. Rows of a table without a label are left out.
The old classifier stays whole until the new one is written.

  --descriptions      a table with the columns class and name"""

from collections.abc import Sequence
from pathlib import Path

from cdfsl_jax.classifier import storage
from cdfsl_jax.classifier.fitting import extend
from cdfsl_jax.classifier.images import labelled_images, spelled_as
from cdfsl_jax.cli import classifiers
from cdfsl_jax.cli.arguments import read_arguments
from cdfsl_jax.cli.classifiers import OPENING, OPENING_HELP
from cdfsl_jax.core.errors import abridge, require


def run(argv: Sequence[str]) -> None:
    values, arguments, _ = read_arguments(__doc__ + OPENING_HELP, argv, descriptions="", **OPENING)
    require(len(arguments) == 2, "Give a classifier and labelled images, as in: cdfsl add classifier more_examples")
    folder, (images, labels) = Path(arguments[0]).expanduser(), labelled_images(arguments[1], may_be_partial=True)
    before, old = storage.describe(folder), classifiers.open_with(arguments[0], values)
    new_classes = sorted(set(spelled_as(old.classes.tolist(), labels)) - set(old.classes.tolist()))
    descriptions = classifiers.read_descriptions(values.descriptions, [*old.classes.tolist(), *new_classes])
    with classifiers.noting_restart(old.model.method):
        new = extend(old, images, labels, descriptions, progress=True)
    require(storage.describe(folder) == before, f"Another command has changed {folder} meanwhile. Run this one again.")
    storage.save(new, folder, overwrite=True)
    if new_classes:
        print(f"New classes: {abridge(new_classes, 20)}.")
    print(*classifiers.describe_fit(new, folder), sep="\n")
