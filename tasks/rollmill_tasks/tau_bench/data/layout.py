"""The pinned upstream version, and the files that its data folder holds."""

from functools import cache
from pathlib import Path

from rollmill_tasks.data_home import data_home
from rollmill_tasks.upstream.pinned import Pin, read_pin

TABLES = {"retail": ("orders", "products", "users"), "airline": ("flights", "reservations", "users")}
SPLITS = {"retail": ("train", "dev", "test"), "airline": ("test",)}


@cache
def pin() -> Pin:
    return read_pin(Path(__file__).with_name("pinned.json"))


def data_folder() -> Path:
    return data_home() / "tau-bench"


def has_data(folder: Path, domain: str, splits: tuple[str, ...]) -> bool:
    """Whether every file that these splits need is there."""
    names = [*TABLES[domain], "tools", "messages", *(f"tasks_{split}" for split in splits)]
    if domain == "airline":
        names.append("airports")
    paths = ["prompts.json", f"{domain}/wiki.md", *(f"{domain}/{name}.json" for name in names)]
    return all((folder / path).is_file() for path in paths)
