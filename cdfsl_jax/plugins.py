"""Lets a config name the user's own method, data set or model as `my_package.module:factory`."""

import pkgutil
import re
from typing import Any

from cdfsl_jax.errors import InputError, first_line

PLUGIN_EXAMPLE = "my_package.module:factory"


def is_plugin(name: str) -> bool:
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def import_plugin(key: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {key} {name} ({first_line(error)}). Check the name, and install the package."
        ) from error
