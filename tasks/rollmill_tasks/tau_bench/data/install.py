"""Fetches the pinned files, checks them and publishes the data folder."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep
from urllib.error import HTTPError
from urllib.request import urlopen

import msgspec

from rollmill_envs.errors import InputError
from rollmill_tasks.tau_bench.data.convert import convert
from rollmill_tasks.tau_bench.data.layout import PinnedFile, pin

RAW_FILES_URL = "https://raw.githubusercontent.com"
RETRY_PAUSES_S = (0.5, 2.0)
_TIMEOUT_S = 20
_PARALLEL_DOWNLOADS = 8


def install(folder: Path, source: str | None = None) -> None:
    """Fill `folder` from a checkout, from the URL of a copy of one, or by default from GitHub.

    A reader never sees part of a file, and several processes may do this at once.
    """
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".tau-bench-") as scratch:
            files = convert(_pinned_files(source))
            files["upstream_manifest.json"] = msgspec.json.format(msgspec.json.encode(pin()), indent=1)
            _publish(files, Path(scratch) / folder.name, folder)
    except OSError as error:
        raise InputError(
            f"Cannot write tau-bench's data to {folder}: {error.strerror}. Set ROLLMILL_DATA to a writable folder."
        ) from error


def _pinned_files(source: str | None) -> dict[str, bytes]:
    if source is None:
        source = f"{RAW_FILES_URL}/{pin().repository}/{pin().commit}"
    if not source.startswith(("http://", "https://")):
        return {file.path: _read(Path(source).expanduser(), file) for file in pin().files}
    # After a failure, `map` cancels the downloads that have not begun.
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        contents = pool.map(partial(_download, source.rstrip("/")), pin().files)
        return {file.path: content for file, content in zip(pin().files, contents, strict=True)}


def _read(checkout: Path, file: PinnedFile) -> bytes:
    path = checkout / file.path
    fix = f"Give the top folder of a checkout of {pin().repository} at commit {pin().commit}."
    try:
        content = path.read_bytes().replace(b"\r\n", b"\n")  # Git on Windows checks out with CRLF.
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {fix}") from error
    if sha256(content).hexdigest() != file.sha256:
        raise InputError(f"{path} is not the pinned file: its SHA-256 differs. {fix}")
    return content


def _download(base_url: str, file: PinnedFile) -> bytes:
    url = f"{base_url}/{file.path}"
    for pause in (0, *RETRY_PAUSES_S):
        sleep(pause)
        try:
            with urlopen(url, timeout=_TIMEOUT_S) as response:
                content: bytes = response.read(file.bytes + 1)
        except (OSError, HTTPException, ValueError) as error:
            cause = str(error)
            if isinstance(error, HTTPError) and error.code < 500 and error.code != 429:
                break
        else:
            if sha256(content).hexdigest() == file.sha256:
                return content
            cause = "its SHA-256 is not the pinned one"
    raise InputError(
        f"Cannot download {url}: {cause}. Without access to it, copy a checkout of {pin().repository} at commit "
        f"{pin().commit} to this machine and run `rollmill data get tau-bench --from CHECKOUT`."
    )


def _publish(files: dict[str, bytes], staged: Path, folder: Path) -> None:
    for name, content in files.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        with (staged / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    try:
        staged.rename(folder)
    except OSError:
        # The folder exists, and may hold files that are not ours.
        for name in files:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.move(staged / name, folder / name)
