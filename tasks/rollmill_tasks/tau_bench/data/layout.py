"""The pinned upstream version, and the files that its data folder holds."""

from functools import cache
from pathlib import Path

import msgspec

from rollmill_tasks.data_home import data_home

TABLES = {"retail": ("orders", "products", "users"), "airline": ("flights", "reservations", "users")}
SPLITS = {"retail": ("train", "dev", "test"), "airline": ("test",)}


class PinnedFile(msgspec.Struct, frozen=True):
    path: str
    bytes: int
    sha256: str


class Pin(msgspec.Struct, frozen=True):
    repository: str
    commit: str
    files: tuple[PinnedFile, ...]


@cache
def pin() -> Pin:
    return msgspec.json.decode(Path(__file__).with_name("pinned.json").read_bytes(), type=Pin)


def data_folder() -> Path:
    return data_home() / "tau-bench"


def has_data(folder: Path, domain: str, splits: tuple[str, ...]) -> bool:
    """Whether every file that these splits need is there."""
    names = [*TABLES[domain], "tools", "messages", *(f"tasks_{split}" for split in splits)]
    if domain == "airline":
        names.append("airports")
    paths = ["prompts.json", f"{domain}/wiki.md", *(f"{domain}/{name}.json" for name in names)]
    return all((folder / path).is_file() for path in paths)
