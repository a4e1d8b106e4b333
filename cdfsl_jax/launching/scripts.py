"""The start of every generated shell script."""

import shlex
from pathlib import Path

from huggingface_hub import constants

from cdfsl_jax.cache import cache_folder


def preamble() -> list[str]:
    """Jobs see the launcher's working directory, which may hold plugins, and the caches that it has filled."""
    caches = {"CDFSL_CACHE": cache_folder(), "HF_HUB_CACHE": Path(constants.HF_HUB_CACHE).absolute()}
    exports = [f"export {name}={shlex.quote(str(folder))}" for name, folder in caches.items()]
    return ["set -e", f"cd {shlex.quote(str(Path.cwd()))}", *exports]
