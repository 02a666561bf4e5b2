"""The files of one commit of a benchmark: read from a checkout or downloaded, checked, and put in a data folder."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import urlopen

import msgspec

from rollmill_envs.errors import InputError

RAW_FILES_URL = "https://raw.githubusercontent.com"
RETRY_PAUSES_S = (0.5, 2.0)
_TIMEOUT_S = 20
_PARALLEL_DOWNLOADS = 8

Files = dict[str, bytes]


class PinnedFile(msgspec.Struct, frozen=True):
    path: str
    bytes: int
    sha256: str


class Pin(msgspec.Struct, frozen=True):
    repository: str
    commit: str
    files: tuple[PinnedFile, ...]


def read_pin(path: Path) -> Pin:
    return msgspec.json.decode(path.read_bytes(), type=Pin)


def install_pinned(pin: Pin, folder: Path, source: str | None, convert: Callable[[Files], Files] = dict) -> None:
    """Fill `folder`, which has the benchmark's name, from a checkout, the URL of a copy of one, or else GitHub.

    A reader never sees part of a file, and several processes may do this at once.
    """
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
            _publish(convert(_pinned_files(pin, folder.name, source)), Path(scratch) / folder.name, folder)
    except OSError as error:
        raise InputError(
            f"Cannot write {folder.name}'s data to {folder}: {error.strerror}. Set ROLLMILL_DATA to a writable folder."
        ) from error


def read_pinned(pin: Pin, checkout: Path, file: PinnedFile, fix: str | None = None) -> bytes:
    """The file's content, if it is the pinned one."""
    path = checkout / file.path
    fix = fix or f"Give the top folder of a checkout of {pin.repository} at commit {pin.commit}."
    try:
        content = path.read_bytes().replace(b"\r\n", b"\n")  # Git on Windows checks out with CRLF.
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {fix}") from error
    if sha256(content).hexdigest() != file.sha256:
        raise InputError(f"{path} is not the pinned file: its SHA-256 differs. {fix}")
    return content


def _pinned_files(pin: Pin, benchmark: str, source: str | None) -> Files:
    if source is None:
        source = f"{RAW_FILES_URL}/{pin.repository}/{pin.commit}"
    if not source.startswith(("http://", "https://")):
        return {file.path: read_pinned(pin, Path(source).expanduser(), file) for file in pin.files}
    # After a failure, `map` cancels the downloads that have not begun.
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        contents = pool.map(partial(_download, pin, benchmark, source.rstrip("/")), pin.files)
        return {file.path: content for file, content in zip(pin.files, contents, strict=True)}


def _download(pin: Pin, benchmark: str, base_url: str, file: PinnedFile) -> bytes:
    url = f"{base_url}/{quote(file.path)}"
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
        f"Cannot download {url}: {cause}. Without access to it, copy a checkout of {pin.repository} at commit "
        f"{pin.commit} to this machine and run `rollmill data get {benchmark} --from CHECKOUT`."
    )


def _publish(files: Files, staged: Path, folder: Path) -> None:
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
