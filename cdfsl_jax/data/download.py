"""Fetches and unpacks an archive once, safely against interruptions and against other processes."""

import hashlib
import http.client
import shutil
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

import filelock
from tqdm import tqdm

from cdfsl_jax.errors import InputError, first_line

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class Archive:
    url: str
    size: int
    sha256: str


def download_and_unpack(archive: Archive, target: Path) -> Path:
    """`target` appears only once it is complete. A transfer that broke off goes on where it stopped."""
    if target.is_dir():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    partial, unpacking = target.with_suffix(".zip.partial"), target.with_suffix(".unpacking")
    cure = f"Run the command again, or unpack {archive.url} yourself and set data.root."
    with filelock.FileLock(target.with_suffix(".lock")):
        if target.is_dir():
            return target
        try:
            _fetch(archive, partial)
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"The download of {target.name} failed ({first_line(error)}). {cure}") from error
        with partial.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        if checksum != archive.sha256:
            partial.unlink()
            raise InputError(f"The download of {target.name} has the wrong checksum, and was deleted. {cure}")
        shutil.rmtree(unpacking, ignore_errors=True)
        with zipfile.ZipFile(partial) as zipped:
            zipped.extractall(unpacking)
        unpacking.rename(target)
        partial.unlink()
    return target


def _fetch(archive: Archive, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    if have >= archive.size:
        return
    request = urllib.request.Request(archive.url, headers={"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            have = 0
        bar = tqdm(desc="Downloading", total=archive.size, initial=have, unit="B", unit_scale=True)
        with bar, partial.open("ab" if have else "wb") as file:
            while have <= archive.size and (chunk := response.read(_CHUNK_BYTES)):
                have += file.write(chunk)
                bar.update(len(chunk))
        # A body that is whole but too short is another file, which the checksum will refuse.
        if have < archive.size and response.length != 0:
            raise ConnectionError(f"interrupted after {have:,} of {archive.size:,} bytes")
