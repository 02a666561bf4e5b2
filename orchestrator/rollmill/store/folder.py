"""The few file operations that a run needs, on a local disk or in object storage."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rollmill.store.ray_jobs import lasting
from rollmill_envs.errors import InputError

T = TypeVar("T")
STAGING = "journal/staging"
"""Files that are half written or not yet committed lie here, where readers of `trials/` never see them."""
_CREDENTIALS = re.compile(r"^s3://[^/?]*[:@]|[?&]\w*(key|secret|token)\w*=", re.IGNORECASE)
"""A secret may hold a slash, so the colon before it is enough."""


class Folder(ABC):
    """Names are relative to the run directory. A missing file raises FileNotFoundError."""

    location: str
    address: str
    """The location from any working directory."""
    appendable: bool

    @abstractmethod
    def names(self, directory: str) -> list[str]:
        """The files in a directory, sorted. One that does not exist has none."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def publish(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Make the whole file appear at once."""

    @abstractmethod
    def append(self, name: str, data: bytes) -> None:
        """Add to a file durably. Where files are not `appendable`, the name must be new."""

    @abstractmethod
    def move(self, targets: Mapping[str, str]) -> None:
        """Give durable files new names, under which each appears at once."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def arrow(self, name: str) -> tuple[Any, str]:
        """The pyarrow file system, and the file's path in it."""


class LocalFolder(Folder):
    appendable = True

    def __init__(self, location: str) -> None:
        self.location = location
        self.root = lasting(Path(os.path.expanduser(location)))  # Path.expanduser raises on `~name`
        self.address = str(self.root)
        try:
            self.address.encode()
        except UnicodeEncodeError:
            raise InputError(f"Parquet readers cannot open {self.address!a}: choose a path that is UTF-8") from None

    def names(self, directory: str) -> list[str]:
        try:
            with os.scandir(self.root / directory) as entries:
                return sorted(f"{directory}/{entry.name}" for entry in entries if entry.is_file())
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def publish(self, name: str, data: bytes, *, durable: bool = True) -> None:
        target, staged = self.root / name, self.root / STAGING / name.replace("/", "-")
        for directory in (staged.parent, target.parent):
            directory.mkdir(parents=True, exist_ok=True)
        try:
            _write(staged, "wb", data, durable)
            staged.replace(target)
        finally:
            staged.unlink(missing_ok=True)
        if durable:
            _sync_directory(target.parent)

    def append(self, name: str, data: bytes) -> None:
        path = self.root / name
        new = not path.exists()
        path.parent.mkdir(exist_ok=True)
        _write(path, "ab", data, durable=True)
        if new:
            _sync_directory(path.parent)

    def move(self, targets: Mapping[str, str]) -> None:
        directories = [self.root / directory for directory in set(map(os.path.dirname, targets.values()))]
        for directory in directories:
            directory.mkdir(exist_ok=True)
        for name, target in targets.items():
            os.replace(f"{self.root}/{name}", f"{self.root}/{target}")
        for directory in directories:
            _sync_directory(directory)

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def arrow(self, name: str) -> tuple[Any, str]:
        from pyarrow.fs import LocalFileSystem

        return LocalFileSystem(), str(self.root / name)


def _write(path: Path, mode: str, data: bytes, durable: bool) -> None:
    with path.open(mode) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class ObjectFolder(Folder):
    """An object appears whole or not at all, so `publish` stages nothing."""

    appendable = False

    def __init__(self, location: str) -> None:
        from pyarrow.fs import FileSystem

        if _CREDENTIALS.search(location):
            raise InputError(
                "the run's URL holds credentials: give them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self.location = self.address = location
        try:
            self._files, self._root = FileSystem.from_uri(_with_single_requests(location))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot use {location}: {error}") from error

    def names(self, directory: str) -> list[str]:
        from pyarrow.fs import FileSelector

        entries = self._files.get_file_info(FileSelector(f"{self._root}/{directory}", allow_not_found=True))
        return sorted(f"{directory}/{entry.base_name}" for entry in entries if entry.is_file)

    def read(self, name: str) -> bytes:
        """pyarrow asks for the size and then for the bytes, so an object that is replaced in between is read again."""
        path = f"{self._root}/{name}"
        while True:
            with self._files.open_input_file(path) as file:
                version = file.metadata()
                try:
                    data = bytes(file.read())
                except OSError:
                    if self._version(path) == version:
                        raise
                else:
                    if self._version(path) == version or _is_json_object(data):
                        return data

    def _version(self, path: str) -> Any:
        with self._files.open_input_file(path) as file:
            return file.metadata()

    def publish(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with self._files.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
            stream.write(data)

    def append(self, name: str, data: bytes) -> None:
        self.publish(name, data)

    def move(self, targets: Mapping[str, str]) -> None:
        for name, target in targets.items():
            self._files.move(f"{self._root}/{name}", f"{self._root}/{target}")  # copied within the store

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete_file(f"{self._root}/{name}")

    def arrow(self, name: str) -> tuple[Any, str]:
        return self._files, f"{self._root}/{name}"


def _is_json_object(data: bytes) -> bool:
    """It is whole then. Over a slow link, `progress.json` and the lease are replaced during every read."""
    try:
        msgspec.json.decode(data, type=dict)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


def _with_single_requests(location: str) -> str:
    """Otherwise pyarrow writes even a few bytes to S3 as a multipart upload, in three requests."""
    if not location.startswith("s3://") or "allow_delayed_open=" in location:
        return location
    return f"{location}{'&' if '?' in location else '?'}allow_delayed_open=true"


def open_folder(location: str | os.PathLike[str]) -> Folder:
    location = os.fspath(location)
    if "://" in location and not location.startswith("file://"):
        return ObjectFolder(location)
    return LocalFolder(location.removeprefix("file://"))


def split_query(location: str) -> tuple[str, str]:
    """The place, with no slash at its end, and any options of its URL, from the question mark on."""
    place, mark, query = location.partition("?") if "://" in location else (location, "", "")
    return place.rstrip("/"), mark + query


def with_suffix(location: str, suffix: str) -> str:
    return suffix.join(split_query(location))


def clear_staging(folder: Folder) -> None:
    for name in folder.names(STAGING):
        folder.remove(name)


def read_json(folder: Folder, name: str, shape: type[T], advice: str) -> T | None:
    """A JSON file that a run need not have. `advice` ends the message if it is damaged."""
    try:
        return msgspec.json.decode(folder.read(name), type=shape)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise InputError(f"{name} in {folder.location} is damaged ({error}){advice}") from error
