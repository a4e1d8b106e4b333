"""A model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from cdfsl_jax.core.errors import InputError, first_line, require

OPEN_CLIP_CONFIG = "open_clip_config.json"


class ModelFiles:
    """Fetches files one by one as they are asked for, all from one revision: the latest, or `name@revision`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._repository, _, revision = name.partition("@")
        self._revision = revision or None
        self._is_local = Path(name).expanduser().is_dir()
        require(
            not self._repository.lower().startswith("facebook/pe-core") or self._is_local,
            f"{name} holds only a pickle, and no tokenizer. Use the same weights from timm, such as timm/PE-Core-B-16.",
        )
        config = self._find_config()
        if config is None:
            raise InputError(f"Model {name} has no config.json. Set model.name to a model in the Hugging Face layout.")
        self.folder = config.parent
        if not self._is_local:
            self._revision = self.folder.name

    @property
    def pinned_name(self) -> str:
        return "" if self._is_local else f"{self._repository}@{self._revision}"

    def _find_config(self) -> Path | None:
        """Offline, the hub client cannot tell a file that the model lacks from one that was never fetched."""
        try:
            return self.find("config.json") or self.find(OPEN_CLIP_CONFIG)
        except InputError as error:
            cached = isinstance(error.__cause__, LocalEntryNotFoundError) and huggingface_hub.try_to_load_from_cache(
                self._repository, OPEN_CLIP_CONFIG, revision=self._revision
            )
            if not isinstance(cached, str):
                raise
            return Path(cached)

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if self._is_local:
            path = Path(self.name).expanduser() / filename
            return path if path.is_file() else None
        try:
            # The cache also remembers which files a revision lacks, which lets a fetched model load offline.
            cached = self._revision and huggingface_hub.try_to_load_from_cache(
                self._repository, filename, revision=self._revision
            )
            if cached is huggingface_hub._CACHED_NO_EXIST:
                return None
            return Path(huggingface_hub.hf_hub_download(self._repository, filename, revision=self._revision))
        except RemoteEntryNotFoundError:
            return None
        except HFValidationError as error:
            raise InputError(
                f"model.name {self.name!r} is neither a folder nor a hub name such as google/siglip2-base-patch16-224."
            ) from error
        except Exception as error:  # The hub client passes on its HTTP library's own exceptions.
            cause = first_line(error.__cause__ or error)[:120]
            raise InputError(
                f"Cannot fetch {filename} of model {self.name} from the Hugging Face hub ({cause}). "
                "Check the name and the connection, or set model.name to a folder that holds the model."
            ) from error

    def read_json(self, filename: str) -> dict[str, Any]:
        """The file's content, or nothing if the model has no such file."""
        path = self.find(filename)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({first_line(error)}). Download the model again.") from error
        require(isinstance(content, dict), f"{path} does not hold a JSON object. Download the model again.")
        return content
